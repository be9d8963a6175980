"""Which layer specs are taken. `test_megatron_options` compares the models that they give with stock Megatron."""

import sys
from types import ModuleType

import pytest
import torch
from stock_megatron import block_spec, described

from moe.integrations.megatron import NonuniformGPTModel
from moe.integrations.megatron.versions import TransformerConfig, gpt_layer_specs
from nonuniform import InputError

pytestmark = pytest.mark.usefixtures("megatron_on_cpu")
local_spec = gpt_layer_specs.get_gpt_layer_local_spec


def test_the_spec_is_taken_by_position_or_by_name_or_left_out():
    config = TransformerConfig(num_layers=2, hidden_size=12, num_attention_heads=4, num_moe_experts=2)
    dense = [
        NonuniformGPTModel(config, local_spec(), 100, 64),
        NonuniformGPTModel(config=config, transformer_layer_spec=local_spec(), vocab_size=100, max_sequence_length=64),
    ]
    assert [model.config.moe_layer_freq for model in dense] == [[0, 0], [0, 0]]
    assert NonuniformGPTModel(config, 100, 64).config.moe_layer_freq == config.moe_layer_freq == 1


def test_a_spec_that_is_not_megatrons_is_refused_by_its_parts():
    from megatron.core.transformer.enums import AttnMaskType

    config, arguments = described("Megatron's defaults")
    own_attention, bidirectional = local_spec(), local_spec()
    own_attention.submodules.self_attention.submodules.core_attention = torch.nn.MultiheadAttention
    bidirectional.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
    short, without_norm = block_spec(config), block_spec(config)
    short.layer_specs.pop()
    without_norm.layer_norm = None
    for spec, message in [
        (own_attention, "core_attention is MultiheadAttention, not DotProductAttention"),
        (bidirectional, "attn_mask_type is .*padding"),
        (local_spec(qk_layernorm=True), "q_layernorm is .*, not IdentityOp"),
        (local_spec(multi_latent_attention=True), "MLASelfAttention"),
        (short, "has 1 layers, but num_layers is 2"),
        (without_norm, "layer_norm is None"),
    ]:
        with pytest.raises(InputError, match=message):
            NonuniformGPTModel(config, spec, **arguments)
    with pytest.raises(InputError, match="num_moe_experts"):
        NonuniformGPTModel(described("no experts")[0], local_spec(4), **arguments)


@pytest.fixture
def transformer_engine_specs(monkeypatch):
    """Megatron makes these specs from classes of its own, and asks Transformer Engine only for its version."""
    from megatron.core import utils
    from megatron.core.extensions.transformer_engine import TENorm
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    monkeypatch.setattr(utils, "get_te_version", lambda: utils.PkgVersion("2.21"))
    monkeypatch.setattr(gpt_layer_specs, "TESpecProvider", TESpecProvider, raising=False)
    monkeypatch.setattr(gpt_layer_specs, "TENorm", TENorm, raising=False)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", ModuleType("transformer_engine.pytorch"))


@pytest.mark.usefixtures("transformer_engine_specs")
@pytest.mark.parametrize("grouped", [False, True])
def test_the_specs_of_megatrons_moe_examples_are_taken(grouped):
    config, arguments = described("Qwen", moe_grouped_gemm=grouped)
    options = {"num_experts": 7, "moe_grouped_gemm": grouped, "qk_layernorm": True}
    for spec, pattern in [
        (local_spec(**options, normalization="RMSNorm"), [1, 1]),
        (gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options), [1, 1]),
        (gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True, pp_rank=0), [0, 1]),
    ]:
        model = NonuniformGPTModel(config, spec, **arguments)
        assert [int(hasattr(layer.mlp.inner, "experts")) for layer in model.decoder.layers] == pattern
