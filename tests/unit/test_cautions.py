"""No key of the trainer's config is ignored in silence."""

import pytest
from harness import ROOT

from moe.training.cautions import unused_keys
from moe.training.config import Config
from nonuniform.config.loader import load_config
from nonuniform.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["model.model_type=gpt_oss", "model.intermediate_size=17"], "model.intermediate_size"),
        (["model.model_type=mixtral", "model.norm_topk_prob=false"], "model.norm_topk_prob"),
        (["train.schedule=constant", "train.min_lr_ratio=0.5"], "train.min_lr_ratio"),
        (["train.steps=5", "train.warmup_steps=6"], "train.warmup_steps"),
        (["validation.fraction=0.2"], "validation.every"),
    ],
)
def test_a_key_without_effect_is_named(overrides, key):
    (warning,) = unused_keys(load_config(Config, None, overrides))
    assert key in warning
    assert not unused_keys(load_config(Config, None, overrides[:-1]))


def test_the_shipped_configs_have_none():
    assert not {path.name for path in ROOT.glob("configs/*.yaml") if unused_keys(load_config(Config, path, []))}


def test_a_key_of_several_types_is_named_plainly():
    message = r"^train\.recompute: Input should be true, false, 'attention' or 'mlp', not 'full'$"
    with pytest.raises(InputError, match=message):
        load_config(Config, None, ["train.recompute=full"])
