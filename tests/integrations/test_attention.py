"""Our attention layers against those of transformers, which get each document alone."""

from contextlib import closing

import pytest
import torch
import transformers
from attention_reference import numbered
from harness import distance
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_moe import modeling_qwen2_moe as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from nonuniform import AdamW, Batching, InputError, Job
from nonuniform.layers import Attention, LatentAttention, LinearScaling, Llama3Scaling, YarnScaling

HIDDEN, HEADS, THETA = 23, 9, 300.0
SCALINGS = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}
YARN = {"rope_type": "yarn", "factor": 7.0, "original_max_position_embeddings": 50}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.7, "high_freq_factor": 3.0}
WHOLE, PACKED = [[29], [29]], [[11, 1, 14, -3], [2, 27]]
NAMES = {
    "heads.query": ("q_b_proj.weight", "q_proj.weight"),
    "kv_heads.key": ("k_proj.weight",),
    "kv_heads.value": ("v_proj.weight",),
    "heads.query_bias": ("q_proj.bias",),
    "kv_heads.key_bias": ("k_proj.bias",),
    "kv_heads.value_bias": ("v_proj.bias",),
    "heads.output": ("o_proj.weight",),
    "output_bias": ("o_proj.bias",),
    "heads.sink": ("sinks",),
    "query_norm.weight": ("q_norm.weight", "q_a_layernorm.weight"),
    "key_norm.weight": ("k_norm.weight",),
    "query_down.weight": ("q_a_proj.weight",),
    "query_down.bias": ("q_a_proj.bias",),
    "key_value_down.weight": ("kv_a_proj_with_mqa.weight",),
    "key_value_down.bias": ("kv_a_proj_with_mqa.bias",),
    "key_value_norm.weight": ("kv_a_layernorm.weight",),
    "heads.key_value": ("kv_b_proj.weight",),
}


def configured(kind, rope, **keys):
    """Their config, and our arguments for the same rotary embedding."""
    rope = {"rope_type": "default"} | rope
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "max_position_embeddings": 350}
    config = kind(**sizes, rope_parameters=rope | {"rope_theta": THETA}, attn_implementation="eager", **keys)
    scaling = SCALINGS.get(rope.pop("rope_type"))
    return config, {"rope_theta": THETA, "rope_scaling": scaling and scaling(**rope)}


def grouped(module, name, rope, ours, **keys):
    def build(dtype):
        kind = getattr(transformers, f"{name}Config")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "__class_validators__", [], raising=False)  # Llama's wants heads that divide the width.
            config, rotary = configured(kind, rope, num_key_value_heads=3, head_dim=14, **keys)
        theirs = getattr(module, f"{name}Attention")(config, 0), getattr(module, f"{name}RotaryEmbedding")(config)
        return Attention(HIDDEN, HEADS, 3, 14, dtype=dtype, **rotary, **ours), *theirs

    return build


def latent(rope, query_rank, interleaved, bias):
    def build(dtype):
        keys = {"q_lora_rank": query_rank, "kv_lora_rank": 13, "qk_nope_head_dim": 7, "qk_rope_head_dim": 10}
        keys |= {"v_head_dim": 5, "rope_interleave": interleaved, "attention_bias": bias, "num_key_value_heads": HEADS}
        config, rotary = configured(transformers.DeepseekV3Config, rope, **keys)
        sizes = {"query_rank": query_rank, "kv_rank": 13, "plain_dim": 7, "rotary_dim": 10, "value_dim": 5}
        ours = LatentAttention(HIDDEN, HEADS, **sizes, dtype=dtype, interleaved=interleaved, bias=bias, **rotary)
        return ours, deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config)

    return build


BIASES = {"qkv_bias": True, "output_bias": True}
LAYERS = {
    "llama": grouped(llama, "Llama", {}, {}),
    "llama3": grouped(llama, "Llama", LLAMA3, BIASES, attention_bias=True),
    "linear": grouped(llama, "Llama", {"rope_type": "linear", "factor": 2.5}, {}),
    "yarn": grouped(llama, "Llama", YARN | {"attention_factor": 0.8, "beta_fast": 3.0, "beta_slow": 0.4}, {}),
    "qwen3": grouped(qwen3, "Qwen3", YARN | {"mscale": 0.6}, {"qk_norm": "head"}),
    "qwen2_moe": grouped(qwen2, "Qwen2Moe", YARN, {"qkv_bias": True, "sliding_window": 6}),
    "gpt_oss": grouped(gpt_oss, "GptOss", YARN | {"truncate": False}, BIASES | {"sinks": True, "sliding_window": 5}),
    "deepseek_v3": latent(YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, 11, interleaved=True, bias=True),
    "deepseek_v3 with whole queries": latent({}, None, interleaved=False, bias=False),
}


def one_by_one(theirs, rotary, window, hidden, lengths):
    outputs = []
    for document in hidden.split([abs(length) for row in lengths for length in row]):
        places = torch.arange(len(document))
        behind = places[:, None] - places
        mask = torch.where((behind < 0) | (behind >= (window or len(places))), -torch.inf, 0.0)
        angles = rotary(document, places[None])
        outputs.append(theirs(document[None], position_embeddings=angles, attention_mask=mask[None, None])[0][0])
    return torch.cat(outputs)


def distances(name, lengths, dtype):
    torch.manual_seed(0)
    ours, theirs, rotary = LAYERS[name](dtype)
    unused, pairs = dict(theirs.double().named_parameters()), {}
    with closing(job := Job(ours, AdamW(), Batching(2, 2))):
        step = job.begin()
        for _, tensor in job.state.tensors():
            other = unused.pop(next(key for key in NAMES[tensor.name] if key in unused))
            other.data.copy_(tensor.parameter.data.new_empty(other.shape).normal_(std=0.3))
            as_ours = torch.t if tensor.name == "heads.output" else torch.clone
            tensor.parameter.data.copy_(as_ours(other.data).reshape(tensor.parameter.shape))
            pairs[tensor] = other, as_ours
        assert not unused
        hidden, gradient = torch.randn(2, 58, HIDDEN, dtype=dtype)
        exact = hidden.double().detach().requires_grad_()
        right = one_by_one(theirs, rotary, getattr(ours, "sliding_window", None), exact, lengths)
        right.backward(gradient.double())
        tokens = step.micro_batch(step.samples, last=False).tokens(29, None if lengths is WHOLE else numbered(lengths))
        output = ours(hidden.requires_grad_(), tokens)
        output.backward(gradient)
        found = {tensor.name: distance(tensor.gradient, turn(other.grad)) for tensor, (other, turn) in pairs.items()}
        return found | {"output": distance(output.detach(), right.detach()), "input": distance(hidden.grad, exact.grad)}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("lengths", [WHOLE, PACKED], ids=["whole", "packed"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 1e-5), (torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_outputs_and_gradients_equal_those_of_transformers(name, lengths, dtype, most):
    """transformers makes its angles and norms in float32, whatever the model's type."""
    assert {key: value for key, value in distances(name, lengths, dtype).items() if not value < most} == {}


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: LinearScaling(0), "factor"),
        (lambda: YarnScaling(None, 10), "factor"),
        (lambda: Llama3Scaling(8, 10, 4, 1), "high_freq_factor"),
        (lambda: Attention(8, 2, 1, 4, dtype=torch.float32, sliding_window=0), "sliding_window"),
    ],
)
def test_a_senseless_argument_is_named(build, named):
    with pytest.raises(InputError, match=named):
        build()
