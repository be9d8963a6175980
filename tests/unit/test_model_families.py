"""The families' configs and tensors, against `transformers`. No job runs here."""

import json
import math
import subprocess
import sys
import typing
from unittest.mock import Mock

import pytest
import torch
import transformers
from families import DENSE, OPTIONS, YARN, config_of, save_model
from harness import configure, environment, words

from moe import Architecture, LanguageModel
from moe.architecture import ModelType
from moe.cli import main
from moe.integrations.huggingface.config import (
    beyond_format,
    read_sizes,
    with_keys,
    with_unrecorded_window,
    write_sizes,
)
from moe.integrations.huggingface.folder import Pretrained
from moe.integrations.huggingface.names import Stored, stored_tensors
from moe.integrations.megatron.limits import check_limits
from moe.models.families import FAMILIES
from moe.training.describe import describe_model
from moe.training.origin import model_warnings
from moe.training.plan_limits import bounded_effort
from moe.training.setup import Setup
from nonuniform import InputError
from nonuniform.config.schema import parse
from nonuniform.state.model import ModelState

LEAST = {"vocab_size": 11, "hidden_size": 256, "num_hidden_layers": 30, "num_attention_heads": 128}
LEAST |= {"intermediate_size": 5, "moe_intermediate_size": 3, "num_local_experts": 32, "num_experts": 32}
STRETCHED = {"factor": 8, "original_max_position_embeddings": 64}
SLIDING, FULL = "sliding_attention", "full_attention"


def saved(config):
    return json.loads(config.to_json_string())


def through_transformers(config):
    """With all that `transformers` assumes, in its own spellings."""
    return saved(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config))))


def meaning(sizes):
    return sizes.resolved() | ({"intermediate_size": 0} if len(sizes.moe_layers) == sizes.num_hidden_layers else {})


def test_every_family_is_listed_and_tested():
    assert list(FAMILIES) == list(typing.get_args(ModelType)) == list(OPTIONS)


@pytest.mark.parametrize("family", OPTIONS)
def test_the_description_has_the_tensors_of_our_model_and_the_size_of_theirs(family):
    sizes = read_sizes(saved(config := config_of(family)))
    described = {
        name: math.prod(stored.shape if isinstance(stored, Stored) else stored.fused_shape(sizes.num_experts))
        for name, stored in stored_tensors(sizes).items()
    }
    state = ModelState(LanguageModel(sizes), (), 0, torch.device("cpu"))
    built = {tensor.name: tensor.count * tensor.unit_size for _, tensor in state.tensors()}
    weights = {name: size for name, size in built.items() if not name.endswith("router.bias")}
    assert described == (built if family == "deepseek_v3" else weights)
    with torch.device("meta"):
        assert sum(weights.values()) == transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.parametrize("family", OPTIONS)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rope_scaling": None, "rope_theta": 77, "use_sliding_window": True},
        {"rope_scaling": {"type": "linear", "factor": 2}, "use_sliding_window": False, "sliding_window": 9},
        {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1.0}, "max_position_embeddings": 64},
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 3, **STRETCHED}},
    ],
)
def test_published_spellings_and_missing_keys_mean_what_they_do_in_transformers(family, keys):
    config = {"model_type": family, **LEAST, **keys}
    sizes = read_sizes(config)
    assert meaning(sizes) == meaning(read_sizes(through_transformers(config)))
    assert (sizes.rope_scaling is not None) == (bool(keys.get("rope_scaling")) or family == "gpt_oss")
    assert meaning(sizes) == meaning(read_sizes(through_transformers(write_sizes(sizes, config, 8, "float32"))))


@pytest.mark.parametrize("family", OPTIONS)
def test_a_family_with_its_defaults_can_be_exported(family):
    sizes = Architecture(model_type=family)
    assert meaning(read_sizes(through_transformers(write_sizes(sizes, {}, 8, "float32")))) == meaning(sizes)
    assert Architecture.model_validate_json(sizes.model_dump_json()) == sizes


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "gemma3"}, "model_type is 'gemma3'; the supported ones are .*gpt_oss"),
        ("qwen3", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("mixtral", {"per_layer_config": {"1": {"num_experts_per_tok": 1}}}, "per_layer_config"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling of type 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 1}}, "rope_scaling.alpha"),
        ("qwen3", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {FULL: YARN}}, "each type of layer"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3, "use_sliding_window": False}, "layer_types"),
        ("mixtral", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"intermediate_size": None, "first_k_dense_replace": 1}, "lacks intermediate_size"),
        ("qwen3_moe", {"intermediate_size": None, "decoder_sparse_step": 2}, "lacks intermediate_size"),
    ],
)
def test_a_config_json_that_we_would_compute_differently_is_refused(family, change, message):
    with pytest.raises(InputError, match=message):
        read_sizes(saved(config_of(family)) | change)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "gemma3"}, "model_type: .*'gpt_oss'.* not 'gemma3'"),
        ({"model_type": "llama", "num_experts": 8}, "model.num_experts"),
        ({"model_type": "qwen3", "mlp_only_layers": [0]}, "model.mlp_only_layers"),
        ({"num_experts": 0}, "model.num_experts"),
        ({"kv_lora_rank": 8}, "model.kv_lora_rank"),
        ({"swiglu_limit": 7}, "model.swiglu_limit"),
        ({"model_type": "gpt_oss", "n_group": 2}, "model.n_group"),
        ({"model_type": "gpt_oss", "swiglu_limit": None}, "model.swiglu_limit"),
        ({"model_type": "deepseek_v3", "head_dim": 8}, "model.head_dim"),
        ({"model_type": "deepseek_v3", "num_key_value_heads": 2}, "model.num_key_value_heads"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 3}, "model.qk_rope_head_dim"),
        ({"model_type": "deepseek_v3", "n_group": 3}, "model.n_group"),
        ({"model_type": "deepseek_v3", "topk_group": 2}, "model.topk_group"),
        ({"model_type": "deepseek_v3", "n_group": 4, "num_experts_per_tok": 3}, "model.topk_group"),
        ({"layer_types": [FULL]}, "model.layer_types"),
        ({"layer_types": [SLIDING, FULL]}, "model.sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "original_max_position_embeddings"),
        ({"rope_scaling": {"rope_type": "yarn", **STRETCHED}, "rope_theta": 1}, "model.rope_theta"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "beta_fast": 8}}, "model.rope_scaling.beta_fast"),
    ],
)
def test_a_key_that_a_family_cannot_honour_is_refused(keys, named):
    with pytest.raises(InputError, match=named):
        parse(Architecture, keys)


def test_an_unknown_family_ends_the_command_before_it_starts(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    for model in ("model.model_type=gemma3", f"model={{pretrained: '{tmp_path}'}}"):
        assert main(["train", *words(tmp_path / "run", model)]) == 2
        assert "'gemma3'" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        *((family, {"sliding_window": 4}, "model.sliding_window") for family in ("llama", "olmoe", "deepseek_v3")),
        ("mixtral", {"sliding_window": 4, "layer_types": [SLIDING, FULL]}, "model.layer_types"),
        ("qwen3_moe", {"sliding_window": 4, "layer_types": [FULL, SLIDING]}, "model.layer_types"),
        ("mixtral", {"attention_bias": True}, "model.attention_bias"),
        ("llama", {"num_attention_heads": 3, "head_dim": 4}, "model.num_attention_heads"),
        ("deepseek_v3", {"mlp_only_layers": [1]}, "model.mlp_only_layers"),
        ("deepseek_v3", {"shared_expert_intermediate_size": 130}, "model.shared_expert_intermediate_size"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}, "model.shared_expert_intermediate_size"),
        ("gpt_oss", {"norm_topk_prob": False}, "model.norm_topk_prob"),
        ("gpt_oss", {"mlp_only_layers": [0]}, "model.mlp_only_layers"),
    ],
)
def test_what_the_format_cannot_hold_is_named(family, keys, named):
    assert named in beyond_format(Architecture(model_type=family, **keys))


def test_windows_and_scaling_may_be_changed_beside_a_pretrained_model():
    original = saved(config_of("qwen3"))
    sizes = read_sizes(original)

    def changed(start=sizes, **keys):
        return with_keys(start, Architecture.model_construct(**keys), keys)

    def windows(each):
        return [each.window(layer) for layer in range(3)]

    assert windows(changed(sliding_window=5)) == [None, 5, 5]
    assert windows(plain := changed(sliding_window=None, rope_scaling=None)) == [None] * 3
    assert windows(changed(plain, sliding_window=5)) == [5] * 3
    assert meaning(read_sizes(through_transformers(write_sizes(plain, original, 8, "float32")))) == meaning(plain)
    with pytest.raises(InputError, match=r"model.attention_bias is False, not True"):
        changed(attention_bias=False)


@pytest.mark.parametrize(("dense", "sparse"), [("llama", "mixtral"), ("qwen3", "qwen3_moe")])
def test_a_dense_model_that_is_given_experts_can_be_exported(dense, sparse):
    original = saved(config_of(dense, attention_bias=False, tie_word_embeddings=True, max_window_layers=0))
    experts = {"model_type": sparse, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
    sizes = parse(Architecture, dict(read_sizes(original)) | experts)
    written = through_transformers(write_sizes(sizes, original, 8, "float32"))
    assert meaning(read_sizes(written)) == meaning(sizes) and sizes.rope_scaling and sizes.tie_word_embeddings
    assert written["eos_token_id"] == 2 and "max_window_layers" not in written


@pytest.mark.parametrize(("seq_len", "context"), [(8, 64), (100, 100)])
def test_an_export_has_the_context_that_it_was_trained_on(seq_len, context):
    original = saved(config_of("llama"))
    assert write_sizes(read_sizes(original), original, seq_len, "float32")["max_position_embeddings"] == context


def test_a_checkpoint_without_the_window_that_it_never_reached_resumes_and_exports_it(tmp_path):
    save_model(
        tmp_path / "model", "mixtral", vocab_size=256, sliding_window=10, rope_parameters={"rope_type": "default"}
    )
    setup = configure(tmp_path / "run", f"model={{pretrained: '{tmp_path / 'model'}'}}")
    written = json.loads(setup.model_dump_json())
    for sizes in (written["config"]["model"], written["pretrained"]["sizes"]):
        assert sizes.pop("sliding_window") == 10
    older = Setup.model_validate_json(json.dumps(written))
    assert older.identity() == setup.identity()
    for run, window in ((older, 10), (setup, None)):  # In the newer run, a null is the user's.
        assert (
            with_unrecorded_window(older.config.model, run.pretrained.sizes, run.pretrained.config).sliding_window
            == window
        )
    windows = [configure(tmp_path / "run", f"model.sliding_window={size}").identity() for size in (8, 9)]
    assert windows[0] != windows[1]


@pytest.mark.parametrize("family", DENSE)
def test_a_dense_run_refuses_router_keys(tmp_path, family):
    model = f"model={{model_type: {family}}}"
    with pytest.raises(InputError, match=r"no experts; leave out router.aux_loss_coef, router.z_loss_coef"):
        configure(tmp_path, model)
    setup = configure(tmp_path, model, "router={aux_loss_coef: 0}", "parallel.ep=4")
    assert model_warnings(setup.config, setup) == [f"a {family} model has no experts to place by parallel.ep"]


@pytest.mark.parametrize(
    "keys",
    [
        "model_type: deepseek_v3",
        "model_type: gpt_oss",
        "attention_bias: true",
        "sliding_window: 9",
        "rope_scaling: {rope_type: linear, factor: 2}",
    ],
)
def test_the_megatron_recipe_refuses_what_it_cannot_map(tmp_path, keys):
    with pytest.raises(InputError, match=f"model.{keys.partition(':')[0]} is"):
        check_limits(configure(tmp_path, f"model={{{keys}}}").config)


def test_a_model_is_described_without_drawing_its_routers():
    sizes = Architecture(hidden_size=1 << 14, num_hidden_layers=128, num_experts=1024)
    with bounded_effort():  # Its routers alone would take 8.6 GB.
        assert describe_model(sizes, 8).replicated.parameters > 128 * 1024 << 14


def test_an_export_has_the_published_keys_that_transformers_does_not_read():
    written = write_sizes(Architecture(model_type="deepseek_v3"), {}, 8, "float32")
    assert (written["scoring_func"], written["topk_method"], written["moe_layer_freq"]) == ("sigmoid", "noaux_tc", 1)
    original = {"model_type": "gpt_oss", **LEAST, "experts_per_token": 4}
    changed = read_sizes(original).model_copy(update={"num_experts_per_tok": 3})
    assert write_sizes(changed, original, 8, "float32")["experts_per_token"] == 3


@pytest.mark.parametrize(("given", "row"), [(-1, 10), (10, 10), (11, None)])
def test_a_padding_token_outside_the_vocabulary_is_read_and_exported_as_transformers_needs(given, row):
    original = {"model_type": "llama", **LEAST, "num_hidden_layers": 1, "pad_token_id": given}
    written = transformers.LlamaConfig.from_dict(write_sizes(read_sizes(original), original, 8, "float32"))
    with torch.device("meta"):
        assert transformers.LlamaModel(written).embed_tokens.padding_idx == row


@pytest.mark.parametrize("error", [RuntimeError("the line dropped"), ConnectionError("the line dropped")])
def test_a_download_of_weights_that_breaks_off_is_explained(tmp_path, monkeypatch, error):
    config_of("llama").save_pretrained(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(return_value=tmp_path / "config.json"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=r"downloading its weights failed \(the line dropped\)"):
        Pretrained.open("owner/model")


def test_configs_and_names_need_no_torch():
    code = "import sys, moe.integrations.huggingface.config, moe.integrations.huggingface.names; "
    code += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=environment(), timeout=60, check=True)
