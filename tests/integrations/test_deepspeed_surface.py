"""Each public method and config key of DeepSpeed is served or refused. One that a new version adds fails these tests.

Whoever adds a name to a list here has read what it does in DeepSpeed's source.
"""

import ast
import dataclasses
import inspect
import json
import textwrap

import deepspeed
import pydantic
import pytest
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from test_deepspeed_scripts import script  # noqa: F401

from moe.integrations.deepspeed import Engine, initialize
from moe.integrations.deepspeed.base import LocalEngine
from moe.integrations.deepspeed.config import (
    REFUSED_KEYS,
    REFUSED_UNDER_ZERO3,
    REPLACED_KEYS,
    ZERO3_TUNING,
    read_config,
    replaced_keys,
)
from moe.integrations.deepspeed.surface import REFUSED
from nonuniform import InputError

pytestmark = pytest.mark.timeout(120)

# Stock's own code, which touches neither the gradients nor the optimizer's state nor another rank.
CALLED = """
    collect_python_gc empty_partition_cache eval flops_profiler_detailed flops_profiler_profile_step get_batch_info
    get_data_types get_global_grad_norm get_lr get_mom get_type is_deepcompile_active is_first_weights_partition_group
    is_gradient_accumulation_boundary torch_autocast_lower_precision_safe_modules train uses_parallelization_pass_only
    was_step_applied zero_cpu_offload zero_nvme_offload_optimizer zero_optimization_partition_gradients
    zero_optimization_partition_weights zero_use_cpu_optimizer
"""
INHERITED = """
    autotuning_metric_path autotuning_model_info_path communication_data_type compile deepspeed_io destroy is_compiled
    is_iterable_style_dataset is_map_style_dataset no_sync save_fp16_model set_gradient_accumulation_boundary
"""
# By section. DeepSpeed itself acts on these, or the job does what they ask.
FOLLOWED = {
    "": """
        activation_checkpointing bfloat16 comet csv_monitor dataloader_drop_last deterministic_mode disable_python_gc
        dump_state gradient_accumulation_steps gradient_clipping log_level managed_gradient_accumulation optimizer
        optimizer.type scheduler scheduler.type steps_per_print tensorboard train_batch_size
        train_micro_batch_size_per_gpu vocabulary_size wandb zero_optimization.stage
    """,
    "zero_optimization.": "gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save",
    "bf16.": "check_grad_overflow enabled",
    "data_types.": "buffer_dtype keep_in_fp32_modules param_dtype",
    "fp16.": """
        auto_cast consecutive_hysteresis enabled hysteresis initial_scale_power loss_scale loss_scale_window
        min_loss_scale
    """,
    "expert_parallel.": """
        enabled autoep_size preset_model moe_layer_pattern expert_pattern router_pattern route_norm route_scale
        score_apply num_expert_groups num_limited_groups score_func top_k load_balance_coeff routed_scaling_factor
        expert_w1 expert_w2 expert_w3 num_experts_attr top_k_attr has_shared_experts shared_experts_pattern
        shared_experts_gate_pattern expert_activation
    """,
}
STOCK_REFUSES = """
    amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula progressive_layer_drop
    quantize_training sparse_attention
"""
# They tune or check stock's own collectives, kernels and buffers, or a refused feature. No result depends on them.
WITHOUT_EFFECT = {
    "": """
        aio bf16.immediate_grad_update disable_allgather gradient_predivide_factor optimizer.legacy_fusion pipeline
        prescale_gradients seq_parallel_communication_data_type timers zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer
    """,
    "checkpoint.": "checkpoint_serialization parallel_write tag_validation universal_skip_expert_fp32",
    "torch_autocast.": "dtype lower_precision_safe_modules",
    "zero_optimization.": """
        contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions
        allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step sub_group_size
        cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment
        memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory
    """,
    "expert_parallel.": """
        validate_folding_routing async_split_plan use_grouped_mm disable_triton_grouped_mm combine_impl gate_up_impl
        row_weighting_impl overlap_weight_grad deferred_dw_rows_per_expert comm_num_sm comm_qp_margin
        comm_max_tokens_per_rank skip_recompute_combine
    """,
}


def public(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


def only_reads_the_config(method):
    if not inspect.isfunction(method):
        return False
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    body = function.body[bool(ast.get_docstring(function)) :]
    return len(body) == 1 and isinstance(body[0], ast.Return) and "self._config" in ast.unparse(body[0])


def test_every_method_of_the_engine_is_accounted_for():
    stock = deepspeed.DeepSpeedEngine
    getters = {name for name in public(stock) if only_reads_the_config(vars(stock)[name])}
    listed = {*CALLED.split(), *INHERITED.split(), *REFUSED}
    assert public(stock) - getters - public(Engine) - public(LocalEngine) - listed == set()
    assert listed <= public(stock)


def test_our_methods_take_stocks_arguments():
    stock = deepspeed.DeepSpeedEngine
    pairs = [(getattr(Engine, name), getattr(stock, name)) for name in public(Engine) & public(stock) - set(REFUSED)]
    for ours, theirs in [*pairs, (initialize, deepspeed.initialize)]:
        theirs = inspect.getclosurevars(theirs).nonlocals.get("func", theirs)  # Inside stock's profiling wrapper.
        assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), ours


def keys_that_stock_reads():
    found = set()

    class Section(dict):
        def get(self, key, default=None):
            found.add(self.path + key)
            return super().get(key, default)

        def __contains__(self, key):
            found.add(self.path + key)
            return super().__contains__(key)

        def keys(self):
            return self

    def section(path, values):
        made = Section(values)
        made.path = path
        return made

    plain = ("checkpoint", "data_types", "torch_autocast", "optimizer", "scheduler")
    config = DeepSpeedConfig(section("", {"train_batch_size": 1} | {name: section(f"{name}.", {}) for name in plain}))
    typed = {"zero_optimization": config.zero_config, "fp16": config.float16_config, "bf16": config.bfloat16_config}
    typed |= {"quantization.torchao": config.quantization_config.torchao, "quantization": config.quantization_config}
    for name, model in typed.items():
        assert isinstance(model, pydantic.BaseModel)
        found |= {f"{name}.{field}" for field in type(model).model_fields}
    return found | {f"expert_parallel.{f.name}" for f in dataclasses.fields(config.expert_parallel_config) if f.init}


def test_every_config_key_is_accounted_for():
    named = [key for key, *_ in (*REFUSED_KEYS, *REFUSED_UNDER_ZERO3, *REPLACED_KEYS)]
    named += [f"zero_optimization.{key}" for key in ZERO3_TUNING]
    sections = {key.rsplit(".", depth)[0] for key in named for depth in range(3)}
    lists = [*FOLLOWED.items(), *WITHOUT_EFFECT.items(), ("", STOCK_REFUSES)]
    listed = {section + key for section, keys in lists for key in keys.split()}
    assert keys_that_stock_reads() - sections - listed == set()
    assert listed <= keys_that_stock_reads()


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


@pytest.mark.parametrize("key", STOCK_REFUSES.split())
def test_stock_refuses_what_it_has_removed(key):
    with pytest.raises(Exception, match=r"removed|no longer"):
        DeepSpeedConfig({"train_batch_size": 1, key: {"enabled": True}})


def test_keys_that_are_refused_or_replaced_are_named():
    for key, *_ in REFUSED_KEYS:
        with pytest.raises(InputError, match=key):
            read_config(None, nested(key, "on"))
    for key, *_ in REPLACED_KEYS:
        (sentence,) = replaced_keys(nested(key, "on"))
        assert sentence.startswith(key)
    assert replaced_keys({"bfloat16": {"bf16_optimizer_states": True}}) and not replaced_keys({})


def test_the_surface_in_a_job(script):  # noqa: F811
    """What the `safe_*_full_*` functions give is compared with stock in test_deepspeed_like_stock.py."""
    wrappers = (DeepSpeedZeroOptimizer, BF16_Optimizer, FP16_Optimizer, FP16_UnfusedOptimizer)
    names = {
        "called": CALLED.split(),
        "refused": list(REFUSED),
        "optimizer": sorted({name for wrapper in wrappers for name in dir(wrapper) if not name.startswith("_")}),
    }
    run = script(
        2,
        f"names = {json.dumps(names)}"
        + textwrap.dedent("""
        from deepspeed import utils
        engine = start(config={"zero_optimization": {"stage": 2}, "wall_clock_breakdown": True})
        optimizer, weight, batch = engine.optimizer, engine.module.moe.deepspeed_moe.gate.wg.weight, torch.ones(3, 4)
        train(engine)

        def refused(words, call, *args):
            with pytest.raises(InputError, match=words):
                call(*args)

        for name in names["called"]:
            getattr(engine, name)()
        for name in names["refused"]:
            refused(f"engine.{name} is not supported", getattr(engine, name))
        served = ["cur_scale", "get_lr", "load_state_dict", "loss_scale", "param_groups", "set_lr", "state"]
        served += ["state_dict", "step", "zero_grad"]
        for name in names["optimizer"]:
            assert hasattr(optimizer, name) == (name in served), name
            if name not in served:
                refused(f"optimizer.{name} is not supported", getattr, optimizer, name)
        refused("call engine.step", optimizer.step)
        refused("call engine.step", optimizer.optimizer.step)
        refused("add_param_group", optimizer.add_param_group, {"params": []})
        refused("optimizer.state is not", lambda: optimizer.state[weight])
        refused("load_state_dict", optimizer.load_state_dict, {"state": {0: {}}, "param_groups": []})

        tested = "get_full_fp32_param get_full_grad get_full_optimizer_state set_full_fp32_param set_full_grad"
        tested += " set_full_optimizer_state update_full_grad_vectorized"
        for name in {name[5:] for name in dir(utils) if name.startswith("safe_")} - set(tested.split()):
            with pytest.raises(AssertionError, match="ZeRO-3"):
                call = getattr(utils, f"safe_{name}")
                call(*[weight] * call.__code__.co_argcount)
        refused("only between", utils.safe_get_full_grad, weight)
        refused("no state 'momentum'", utils.safe_get_full_optimizer_state, weight, "momentum")

        assert len(next(iter(engine.deepspeed_io(list(range(12)), num_local_io_workers=0, pin_memory=False)))) == 3
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(engine(batch))
        engine.step()
        engine.set_gradient_accumulation_boundary(True)
        engine.backward(engine(batch))
        engine.zero_grad()
        engine.step()
        assert engine.global_steps == 2 and engine.get_data_parallel_rank() == rank
        engine.destroy()
        """),
    )
    assert len(run.warnings("wall_clock_breakdown is not followed")) == len(run.warnings("does not discard")) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("engine(batch).backward(); engine.backward(engine(batch))", "loss.backward() is not supported"),
        (
            "engine.backward(engine(batch)); torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3); engine.step()",
            "set gradient_clipping in the config instead",
        ),
        ("next(model.moe.deepspeed_moe.experts.parameters()).requires_grad_(False); engine(batch)", "in all experts"),
    ],
)
def test_what_cannot_be_as_in_stock_is_refused(script, text, words):  # noqa: F811
    start = """
        model, batch = Model(), torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))
        model.moe = MoE(4, torch.nn.Linear(4, 4), 4, ep_size=2, k=2, drop_tokens=False)
        engine = start(model=model, config={"nonuniform": {"parallel": {"expert_copies": 1}}})
    """
    assert words in script(2, textwrap.dedent(start) + text, status="refused").outcome.message
