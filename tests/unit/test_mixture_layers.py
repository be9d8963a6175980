"""The routers, experts and MLPs against transformers' modules, in outputs and in every gradient."""

from contextlib import closing

import pytest
import torch
import transformers
from harness import distance
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

from moe import ExpertPolicy, Routing
from moe.layers.experts import Experts
from moe.layers.grouped import grouped_linear
from moe.layers.mixture import MoELayer
from moe.layers.router import Groups, Router
from moe.layers.shared import SelfGated
from nonuniform import AdamW, Batching, Job
from nonuniform.layers import GatedMLP
from nonuniform.layers.swiglu import Clamp

HIDDEN, WIDTH, EXPERTS, TOP_K, TOKENS = 11, 7, 15, 3, 53
FLOAT = torch.float32


def ours(shared=None, experts=None, **router):
    router = Router(HIDDEN, EXPERTS, TOP_K, Routing(aux_loss_coef=0), dtype=FLOAT, key=(0,), **router)
    return MoELayer(router, Experts(EXPERTS, HIDDEN, WIDTH, ExpertPolicy(1, 0), dtype=FLOAT, **experts or {}), shared)


def mlp_names(prefix, theirs):
    return {
        f"{prefix}columns.gate": (theirs.gate_proj.weight, torch.clone),
        f"{prefix}columns.up": (theirs.up_proj.weight, torch.clone),
        f"{prefix}columns.down": (theirs.down_proj.weight, torch.t),
    }


def routed_names(theirs):
    return {
        "router.weight": (theirs.gate.weight, torch.clone),
        "experts.gate_up": (theirs.experts.gate_up_proj, torch.clone),
        "experts.down": (theirs.experts.down_proj, torch.clone),
    }


def assert_alike(layer, theirs, names):
    """`names` gives each of our tensors as one of theirs, with the function that puts it in our order."""
    random = torch.Generator().manual_seed(0)
    with closing(job := Job(layer, AdamW(), Batching(1, 1))):
        step = job.begin()
        tensors = {tensor.name: tensor for _, tensor in job.state.tensors()}
        assert {name for name, tensor in tensors.items() if tensor.trainable} == names.keys() - {"router.bias"}
        for name, (source, arrange) in names.items():
            source.data.normal_(std=0.5, generator=random)
            tensors[name].parameter.data.copy_(arrange(source.data).reshape(tensors[name].parameter.shape))
        hidden, above = torch.randn(2, TOKENS, HIDDEN, generator=random)
        given, also_given = hidden.clone().requires_grad_(), hidden.clone().requires_grad_()
        found, right = layer(given, step.micro_batch(step.samples, last=False).tokens(TOKENS)), theirs(also_given[None])
        right = (right[0] if isinstance(right, tuple) else right)[0]
        torch.autograd.backward([found, right], [above, above])
        assert distance(found.detach(), right.detach()) < 1e-5
        assert distance(given.grad, also_given.grad) < 1e-5
        for name, (source, arrange) in names.items():
            if source.requires_grad:
                assert distance(tensors[name].gradient.flatten(), arrange(source.grad).flatten()) < 1e-5, name


@pytest.mark.parametrize("normalise", [True, False])
def test_deepseek_v3(normalise):
    config = transformers.DeepseekV3Config(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        n_shared_experts=2,
        n_group=5,
        topk_group=2,
        routed_scaling_factor=2.5,
        norm_topk_prob=normalise,
        experts_implementation="eager",
    )
    theirs, shared = DeepseekV3MoE(config), GatedMLP(HIDDEN, 2 * WIDTH, dtype=FLOAT)
    names = routed_names(theirs) | mlp_names("shared.", theirs.shared_experts)
    names["router.bias"] = theirs.gate.e_score_correction_bias, torch.clone
    assert_alike(ours(shared, normalise=normalise, sigmoid=True, scale=2.5, groups=Groups(5, 2)), theirs, names)


def test_qwen2_moe():
    config = transformers.Qwen2MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        shared_expert_intermediate_size=13,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
    )
    theirs, shared = Qwen2MoeSparseMoeBlock(config), SelfGated(GatedMLP(HIDDEN, 13, dtype=FLOAT), HIDDEN, key=(0,))
    names = routed_names(theirs) | mlp_names("shared.mlp.", theirs.shared_expert)
    names["shared.gate"] = theirs.shared_expert_gate.weight, torch.clone
    assert_alike(ours(shared, normalise=False), theirs, names)


@pytest.mark.parametrize("linear", [grouped_linear, lambda *given: grouped_linear(*given)], ids=["own", "other"])
def test_gpt_oss(linear):
    config = transformers.GptOssConfig(
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        swiglu_limit=1.5,  # About one standard deviation, so that many values are cut off.
        experts_implementation="eager",
    )

    def apart(interleaved):
        return torch.cat([interleaved[:, ::2], interleaved[:, 1::2]], dim=1)

    theirs = GptOssMLP(config)
    names = {
        "router.weight": (theirs.router.weight, torch.clone),
        "router.logit_bias": (theirs.router.bias, torch.clone),
        "experts.gate_up": (theirs.experts.gate_up_proj, lambda weight: apart(weight.mT)),
        "experts.gate_up_bias": (theirs.experts.gate_up_proj_bias, apart),
        "experts.down": (theirs.experts.down_proj, lambda weight: weight.mT),
        "experts.down_bias": (theirs.experts.down_proj_bias, torch.clone),
    }
    experts = {"bias": True, "clamp": Clamp(1.5, config.swiglu_alpha), "linear": linear}
    assert_alike(ours(experts=experts, normalise=True, logit_bias=True), theirs, names)


def test_llamas_mlp_with_biases():
    config = transformers.LlamaConfig(
        hidden_size=HIDDEN, num_attention_heads=1, head_dim=2, intermediate_size=518, mlp_bias=True
    )
    theirs = LlamaMLP(config)
    names = mlp_names("", theirs) | {
        "columns.gate_bias": (theirs.gate_proj.bias, torch.clone),
        "columns.up_bias": (theirs.up_proj.bias, torch.clone),
        "down_bias": (theirs.down_proj.bias, torch.clone),
    }
    assert_alike(GatedMLP(HIDDEN, 518, dtype=FLOAT, bias=True), theirs, names)


def test_borrowed_choices_may_be_junk_and_one_that_is_not_served_adds_nothing():
    layer, random = ours(normalise=True), torch.Generator().manual_seed(0)
    with closing(job := Job(layer, AdamW(), Batching(1, 1))):
        step = job.begin()
        tokens = step.micro_batch(step.samples, last=False).tokens(TOKENS)
        hidden, weights = torch.randn(TOKENS, HIDDEN, generator=random), torch.rand(TOKENS, TOP_K, generator=random)
        junk = torch.randint(-(2**62), 2**62, (TOKENS, TOP_K), generator=random)
        junk[0], junk[1] = -1, 0
        output = layer._borrowed(hidden, weights, junk, tokens)
        output.sum().backward()
        assert not output[0].any() and output[1].all() and not layer.experts.load.partial.any()
