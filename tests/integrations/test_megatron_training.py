"""`scripts/train_megatron_moe.py`: the trainer's config, ranks, events and faults with a Megatron model."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import EXACT, ROOT, Run, configure, distance, environment, fault, train, words
from safetensors.torch import load_file
from stock_megatron import stock_logits, stock_loss, stock_model
from test_megatron_weights import save

from moe.cli import main
from moe.data import Samples
from moe.integrations.megatron import load_run, stock_state_dict
from moe.integrations.megatron.run import TrainedModel, model_arguments, model_for_weights, transformer_config
from moe.training.config import Config
from moe.training.prepare import prepare
from moe.training.setup import MEGATRON
from nonuniform import InputError
from nonuniform.config.loader import load_config

SCRIPT = [sys.executable, str(ROOT / "scripts/train_megatron_moe.py")]
EXOTIC = [
    "megatron={normalization: LayerNorm, activation_func: gelu, gated_linear_unit: false, add_bias_linear: true}",
    "megatron.position_embedding_type=learned_absolute",
    "megatron.moe_router_score_function=sigmoid",
    "megatron.moe_router_num_groups=4",
    "megatron.moe_router_group_topk=2",
    "model.num_experts=8",
]
DROPOUT = ["megatron.hidden_dropout=0.2", "megatron.attention_dropout=0.3"]
BY_PASS = ["megatron.moe_router_load_balancing_type=aux_loss", "megatron.moe_expert_capacity_factor=0.8"]


def losses(run):
    return [event["loss"] for event in run.events("step")]


@pytest.mark.slow
def test_the_script_survives_a_kill_and_takes_the_steps_of_nonuniform_train(tmp_path):
    faults = [fault(3, 1, phase="backward"), fault(2, 2, "nan"), fault(5, 3, "corrupt")]
    run = Run(configure(tmp_path))  # Its reference starts from the weights of `nonuniform train`.
    arguments = words(tmp_path, "train.recompute=true", "resilience.verify_every=5", faults=faults)
    done = subprocess.run([*SCRIPT, *arguments], capture_output=True, text=True, env=environment(), timeout=200)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr and "MLP" not in done.stderr and "DEPRECATED" not in done.stderr
    assert [event["rank"] for event in run.events("failure")] == [1] and run.degrees() == [[2, 2], [1, 2]]
    assert [(event["step"], event["rank"]) for event in run.events("corruption")] == [(2, 2), (5, 3)]
    run.assert_exact()


def assert_same_run(run, reference):
    print(f"losses differ by {np.abs(np.divide(losses(run), losses(reference)) - 1).max():.1e}")
    assert losses(run) == pytest.approx(losses(reference), rel=EXACT, abs=0)
    model = model_for_weights(run.setup.config)
    for field in ("weight", "exp_avg", "exp_avg_sq"):
        ours, theirs = (stock_state_dict(model, each.setup.config.output, field) for each in (run, reference))
        assert max(distance(ours[name], theirs[name]) for name in theirs) <= EXACT, field


@pytest.mark.slow
def test_a_kill_mid_step_at_2_by_2_gives_the_unbroken_run(megatron_fork_server, tmp_path):
    # Mixtral has no key norm. Without rotation its bias would have a gradient of zero, which is only rounding.
    options = [*EXOTIC, "model.model_type=mixtral", "router.jitter=0.1", "train.steps=30"]
    unbroken = train(megatron_fork_server, tmp_path / "unbroken", *options, recipe=MEGATRON)
    faults = [fault(2, 0, phase="backward"), fault(3, 0, "rejoin")]
    broken = train(megatron_fork_server, tmp_path / "broken", *options, faults=faults, recipe=MEGATRON)
    assert [event["rank"] for event in broken.events("failure")] == [0] and not broken.events("rollback")
    assert broken.degrees() == [[2, 2], [1, 2], [2, 2]]
    assert_same_run(broken, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [*BY_PASS, "train.micro_batch=1"]], ids=["alone", "with passes of one sample"])
def test_dropout_through_a_kill_and_a_drain_gives_the_run_of_one_process(megatron_fork_server, tmp_path, more):
    options = [*DROPOUT, *more, "train.steps=8"]
    alone = train(megatron_fork_server, tmp_path / "alone", *options, "parallel={dp: 1, tp: 1}", recipe=MEGATRON)
    faults = [fault(2, 0, phase="backward"), fault(4, 3, "drain")]
    options.append("train.recompute=true")
    broken = train(megatron_fork_server, tmp_path / "broken", *options, faults=faults, recipe=MEGATRON)
    assert [event["rank"] for event in broken.events("failure")] == [0] and not broken.events("rollback")
    assert broken.degrees() == [[2, 2], [1, 2], [1, 1]]
    assert_same_run(broken, alone)
    assert sum("depend on the layout" in event["message"] for event in broken.events("warning")) == bool(more)


def test_ranks_without_heads_tokens_or_samples(megatron_fork_server, tmp_path):
    options = [*EXOTIC, "model.num_attention_heads=2", "train.global_batch=1", "data.seq_len=2", "train.steps=2"]
    options += ["model.intermediate_size=2", "validation={every: 1, samples: 1}", *DROPOUT, *BY_PASS]
    alone = train(megatron_fork_server, tmp_path / "alone", *options, "parallel={dp: 1, tp: 1}", recipe=MEGATRON)
    spread = train(
        megatron_fork_server, tmp_path / "spread", *options, "parallel.tp=3", "parallel.ep=6", recipe=MEGATRON
    )
    assert losses(spread) == pytest.approx(losses(alone), rel=EXACT, abs=0)


@pytest.mark.slow
def test_a_degree_for_each_part_gives_the_run_of_one_process(megatron_fork_server, tmp_path):
    options = [*EXOTIC, *DROPOUT, *BY_PASS, "model.model_type=qwen3_moe", "train.global_batch=4", "train.steps=3"]
    alone = train(megatron_fork_server, tmp_path / "alone", *options, "parallel={dp: 1, tp: 1}", recipe=MEGATRON)
    layout = "parallel={dp: 1, tp: 4, degrees: {attention: 2, mlp: 2, vocabulary: 1}}"
    spread = train(megatron_fork_server, tmp_path / "spread", *options, layout, recipe=MEGATRON)
    assert set(spread.events("layout")[0]["shards"]["embedding.rows"].values()) == {256}
    assert losses(spread) == pytest.approx(losses(alone), rel=EXACT, abs=0)


@pytest.mark.usefixtures("megatron_on_cpu")
def test_from_megatrons_checkpoint_and_data_set_back_to_megatron(megatron_fork_server, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    ids = torch.randint(256, (200,), generator=torch.Generator().manual_seed(0))
    builder = IndexedDatasetBuilder(str(tmp_path / "text.bin"), np.uint16)
    builder.add_document(ids[:50], [20, 30])
    builder.add_document(ids[50:], [150])
    builder.finalize(str(tmp_path / "text.idx"))
    batches = ids.unfold(0, 11, 10).split(7)
    options = [*EXOTIC, f"data.path={tmp_path / 'text'}", "data.shuffle=false", "train.dtype=float32"]
    config = configure(tmp_path / "run", *options, recipe=MEGATRON).config
    save(stock := stock_model(transformer_config(config), model_arguments(config)), tmp_path / "stock")

    options.append(f"megatron.checkpoint={tmp_path / 'stock'}")
    run = train(megatron_fork_server, tmp_path / "run", *options, "train.steps=1", recipe=MEGATRON)
    assert losses(run) == pytest.approx([stock_loss(stock, batches[0]).item()], rel=1e-5)

    config, arguments, weights = load_run(tmp_path / "run")
    (exported := stock_model(config, arguments)).load_state_dict(weights)
    assert distance(*(stock_logits(model, batches[1][:, :-1]).detach() for model in (exported, stock))) > 0.01
    shutil.rmtree(tmp_path / "stock")  # A resumed run does not need it.
    run = train(
        megatron_fork_server, tmp_path / "run", *options, "train.steps=2", "parallel={dp: 1, tp: 3}", recipe=MEGATRON
    )
    assert losses(run)[1] == pytest.approx(stock_loss(exported, batches[1]).item(), rel=1e-5)

    with pytest.raises(InputError, match=r"megatron\.activation_func was gelu, not relu"):
        configure(tmp_path / "run", *options, "megatron.activation_func=relu", recipe=MEGATRON)
    with pytest.raises(InputError, match="holds another model"):
        stock_state_dict(TrainedModel(configure(tmp_path / "other").config), tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "folder")]) == 0
    tensors = {key: value for key, value in load_run(tmp_path / "run")[2].items() if value is not None}
    torch.testing.assert_close(load_file(tmp_path / "folder" / "model.safetensors"), tensors, rtol=0, atol=0)


def test_bfloat16_from_an_exported_hugging_face_folder(megatron_fork_server, tmp_path):
    options = ["router.bias_update_rate=0", "data.shuffle=false", "train.lr=0", "train.steps=1"]
    first = train(megatron_fork_server, tmp_path / "first", *options, recipe=MEGATRON)
    assert main(["export", str(tmp_path / "first"), str(tmp_path / "folder")]) == 0
    options += [f"model={{pretrained: {tmp_path / 'folder'}}}", "train.seed=1", "train.dtype=bfloat16"]
    second = train(megatron_fork_server, tmp_path / "second", *options, recipe=MEGATRON)
    assert losses(second) == pytest.approx(losses(first), rel=0.01)
    assert torch.equal(*(run.checkpoint().units("layers.0.mlp.columns.up").float() for run in (first, second)))


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatrons_own_data_sets_are_read(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    ids = torch.randint(60_000, (41,), generator=torch.Generator().manual_seed(0))
    part = IndexedDatasetBuilder(str(tmp_path / "part.bin"), dtype)
    part.add_document(ids[7:], [30, 4])
    part.finalize(str(tmp_path / "part.idx"))
    merged = IndexedDatasetBuilder(str(tmp_path / "all.bin"), dtype)
    merged.add_item(ids[:7])
    merged.end_document()
    merged.add_index(str(tmp_path / "part"))
    merged.finalize(str(tmp_path / "all.idx"))
    setup = configure(tmp_path / "run", f"data.path={tmp_path / 'all.idx'}", "model.vocab_size=60000")
    assert Samples(setup.tokens, 10, shuffle=False, seed=0).batch(range(4)).tolist() == ids.unfold(0, 11, 10).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.model_type=olmoe"], "model.model_type is olmoe"),
        (["model.clip_qkv=1"], "model.clip_qkv"),
        (["model.num_experts_per_tok=1", "model.norm_topk_prob=true"], "model.norm_topk_prob"),
        (["megatron.moe_router_num_group=2"], "did you mean 'moe_router_num_groups'"),
        (["megatron.moe_router_group_topk=2"], "moe_router_num_groups must be specified"),
        (["megatron.moe_token_drop_policy=position"], "needs megatron.moe_expert_capacity_factor"),
        (["megatron.checkpoint=nowhere"], "cannot read nowhere"),
    ],
)
def test_bad_input_is_found_before_any_worker_starts(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        configure(tmp_path / "run", *overrides, recipe=MEGATRON)
    assert not (tmp_path / "run").exists()


def test_nonuniform_train_refuses_the_megatron_section(tmp_path):
    with pytest.raises(InputError, match=r"train_megatron_moe\.py"):
        configure(tmp_path, "megatron.add_qkv_bias=true")


@pytest.mark.parametrize("file", sorted((ROOT / "configs/megatron").glob("*.yaml")), ids=lambda file: file.name)
def test_the_example_configs_build(tmp_path, file):
    config = prepare(load_config(Config, file, [f"output={tmp_path}"]), recipe=MEGATRON).config
    assert len(model_for_weights(config).gpt.decoder.layers) == config.model.num_hidden_layers


@pytest.mark.slow
def test_a_stage_takes_over_the_megatron_section(megatron_fork_server, tmp_path):
    alone = ["parallel.dp=1", "parallel.tp=1", "train.warmup_steps=0", "router.bias_update_rate=0"]
    train(megatron_fork_server, tmp_path / "a", *alone, *EXOTIC, "train.steps=1", "train.lr=0", recipe=MEGATRON)
    stage = [*alone, "model={}", f"train.init_from={tmp_path / 'a'}", "train.steps=1"]
    with pytest.raises(InputError, match=r"data\.seq_len is 12, but train\.init_from has learned 10 positions"):
        configure(tmp_path / "b", *stage, "data.seq_len=12", recipe=MEGATRON)
    second = train(megatron_fork_server, tmp_path / "b", *stage, recipe=MEGATRON)
    assert second.setup.config.megatron.normalization == "LayerNorm"
    first = Run(configure(tmp_path / "a", *alone, *EXOTIC, recipe=MEGATRON))
    assert losses(second) == pytest.approx(losses(first), rel=EXACT)


@pytest.mark.slow
def test_fsdp_through_a_kill(megatron_fork_server, tmp_path):
    options, faults = [*EXOTIC, "model.model_type=mixtral", "train.steps=3"], [fault(2, 0, phase="backward")]
    alone = train(megatron_fork_server, tmp_path / "alone", *options, "parallel={dp: 1, tp: 1}", recipe=MEGATRON)
    cut = train(megatron_fork_server, tmp_path / "cut", *options, "parallel.fsdp=true", faults=faults, recipe=MEGATRON)
    assert "(pieces 0):ids" in cut.checkpoint()._keys and not cut.events("rollback")
    assert_same_run(cut, alone)
