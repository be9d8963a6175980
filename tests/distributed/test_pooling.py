"""Pooling: where attention's degree is 1, a damaged team spreads its tokens evenly, wherever sequences end."""

import json

import harness
import numpy as np
import pytest
from chats import word, write_rows
from harness import fault, slow, train
from packed_reference import PackedReference

from moe.training.recipe import native

WITHOUT_TP = "parallel={dp: 4, tp: 1, ep: 4, expert_copies: 2, lend_tokens: true}"
DEGREE_ONE = "parallel={dp: 2, tp: 4, degrees: {attention: 1, mlp: 2, vocabulary: 1}, lend_tokens: true}"
WIDE_TEAM = "parallel={dp: 2, tp: 2, ep: 4, expert_copies: 2, fsdp: true, degrees: {attention: 1}, lend_tokens: true}"
ON_BOTH_BACKENDS = pytest.mark.parametrize("backend", ["gloo", *slow("stand_in")], indirect=True)
RECIPE = f"{__name__}:recording"
SMALL = "hidden_size: 18, num_hidden_layers: 2, num_attention_heads: 3, intermediate_size: 11, initializer_range: 0.2"
EXPERTS = "num_experts: 7, moe_intermediate_size: 5"
FAMILIES = {
    "deepseek_v3": "",
    "gpt_oss": "sliding_window: 4, num_key_value_heads: 1",
    "olmoe": "clip_qkv: 1.5, num_key_value_heads: 3",
    "qwen2_moe": "shared_expert_intermediate_size: 7, num_key_value_heads: 1",
}


def recording(setup):
    """Each rank writes down its training passes."""
    recipe = native(setup)

    def record(module, arguments):
        ids, batch = arguments
        tokens = batch.tokens(ids.shape[1] - 1)
        first = batch.samples.start - batch.left_out[0]
        facts = {"step": first // setup.config.train.global_batch + 1, "pooled": batch.pooled, "rows": tokens.rows}
        if batch.training:
            with (setup.config.output / f"passes-{batch.mesh.rank}").open("a") as file:
                print(json.dumps(facts | {"loaded": len(ids)}), file=file)

    recipe.model.register_forward_pre_hook(record)
    return recipe


def passes(run, rank, step):
    lines = (run.setup.config.output / f"passes-{rank}").read_text().splitlines()
    return [each for each in map(json.loads, lines) if each["step"] == step]


def assert_cut(run, rank, step):
    """That rank's passes in that step were pooled, and cut inside sequences."""
    seen = passes(run, rank, step)
    assert seen and all(each["pooled"] for each in seen)
    assert any(rows % run.setup.config.data.seq_len for each in seen for rows in each["rows"])


@ON_BOTH_BACKENDS
def test_a_dead_ranks_sequences_add_no_pass(fork_server, tmp_path):
    sizes = ["train.global_batch=8", "train.micro_batch=1", "train.steps=40", "data.seq_len=12", "router.jitter=0.1"]
    faults = [fault(2, 1, phase="backward"), fault(4, 1, "rejoin")]
    validation = "validation={every: 3, samples: 5}"
    run = train(fork_server, tmp_path, WITHOUT_TP, *sizes, validation, faults=faults, recipe=RECIPE)
    assert run.degrees() == [[1, 1, 1, 1], [1, 0, 1, 1], [1, 1, 1, 1]] and not run.events("rollback")
    for rank in (0, 2, 3):
        assert [each["rows"] for each in passes(run, rank, 1)] == [[12]] * 2
        assert [(each["rows"], each["loaded"]) for each in passes(run, rank, 3)] == [([16, 16, 16], 2)] * 2
    run.assert_exact()


@pytest.mark.parametrize("family", ["deepseek_v3", *slow("gpt_oss", "olmoe", "qwen2_moe")])
def test_families_with_packing(fork_server, tmp_path, monkeypatch, family):
    """With one sequence in a pass, the last rank needs the keys of two ranks."""
    monkeypatch.setattr(harness, "reference_for", PackedReference)
    random = np.random.default_rng(0)
    rows = [{"prompt": word(random, 14), "completion": word(random, 8)} for _ in range(60)]
    model = f"model={{model_type: {family}, {SMALL}, {EXPERTS}, {FAMILIES[family]}}}"
    data = f"data={{seq_len: 25, packing: documents, path: {write_rows(tmp_path / 'rows.jsonl', rows)}}}"
    sizes = ["train.global_batch=5", "train.micro_batch=4", "train.steps=4", "train.recompute=true", "train.eps=1e-6"]
    layout = [WITHOUT_TP, "train.micro_batch=1"] if family in ("deepseek_v3", "olmoe") else [DEGREE_ONE]
    run = train(fork_server, tmp_path / "run", model, data, *sizes, *layout, faults=[fault(2, 2)], recipe=RECIPE)
    assert_cut(run, rank=0, step=3)
    run.assert_exact()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "backend"), [(DEGREE_ONE, "stand_in"), (WIDE_TEAM, "gloo")], indirect=["backend"], ids=["tp", "ep"]
)
def test_a_tp_group_whose_attention_has_degree_one(fork_server, tmp_path, layout):
    faults = [fault(2, 1, phase="dispatch"), fault(4, 1, "rejoin"), fault(15, 0, phase="sync")]
    run = train(
        fork_server,
        tmp_path,
        layout,
        "train.steps=30",
        "train.global_batch=10",
        "data.seq_len=11",
        faults=faults,
        recipe=RECIPE,
    )
    assert_cut(run, rank=2, step=3)
    assert not run.events("rollback")
    run.assert_exact()


@pytest.mark.slow
def test_each_stage_cuts_a_pass_by_its_own_ranks(fork_server, tmp_path):
    layout = "parallel={dp: 2, pp: 2, tp: 3, degrees: {attention: 1, mlp: 1, vocabulary: 1}, lend_tokens: true}"
    sizes = ["train.global_batch=12", "train.micro_batch=3", "train.steps=6", "data.seq_len=11"]
    faults = [fault(2, 1, phase="backward"), fault(4, 5, "drain")]
    run = train(fork_server, tmp_path, layout, *sizes, "model.tie_word_embeddings=true", faults=faults, recipe=RECIPE)
    assert_cut(run, rank=0, step=3)
    first, second = (passes(run, rank, 3)[0]["rows"] for rank in (0, 3))
    assert (len(first), len(second)) == (2, 3) and sum(first) == sum(second)
    assert not run.events("rollback")
    run.assert_exact()
