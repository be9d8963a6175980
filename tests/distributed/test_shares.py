"""Jobs that follow the planner of shares, against one float64 process."""

import pytest
import torch
from harness import fault, slow, train

from moe.training.preview import preview
from moe.training.recipe import native

LATENT = [
    "model={model_type: deepseek_v3, hidden_size: 18, num_hidden_layers: 2, num_attention_heads: 3}",
    "model.intermediate_size=11",
    "model.initializer_range=0.2",
    "model.num_experts=7",
    "model.moe_intermediate_size=5",
]


def assert_as_planned(run, failed):
    """`nonuniform plan` says what the job's last layout was."""
    planned, last = preview(run.setup.config, 1, failed, None).layout, run.events("layout")[-1]
    assert all(planned[field] == last[field] for field in ("batch", "lent", "pooled"))


def test_without_tp_or_ep_passes_widen_and_loans_even_out_the_rest(fork_server, tmp_path):
    layout = "parallel={dp: 4, tp: 1, device: cpu, lend_tokens: true}"
    run = train(fork_server, tmp_path, layout, "train.global_batch=8", "train.micro_batch=2", faults=[fault(2, 3)])
    first, *_, last = run.events("layout")
    assert (first["batch"], first["lent"], first["pooled"]) == ([2, 2, 2, 2], [], [])
    assert last["batch"] == [3, 3, 2, 0]
    assert [(each["lender"], list(each["helpers"])) for each in last["lent"]] == [(0, ["2"]), (1, ["2"])]
    assert_as_planned(run, [3])
    run.assert_exact()


def short_of_memory(setup):
    """Logs each pass. From step 3 to 18, a rank has no room for two sequences."""
    recipe = native(setup)

    def hook(module, arguments):
        batch = arguments[-1]
        step = batch.samples.start // 4 + 1
        if 3 <= step <= 18 and len(batch.samples) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if batch.samples:
            (setup.config.output / f"pass-{step}-{batch.index}-{len(batch.samples)}").touch()

    recipe.model.register_forward_pre_hook(hook)
    return recipe


def test_a_lost_rank_adds_a_pass_only_after_the_wider_one_has_run_out_of_memory(fork_server, tmp_path):
    layout = "parallel={dp: 4, tp: 1, device: cpu, lend_tokens: true}"
    sizes = ["train.global_batch=4", "train.micro_batch=1", "train.steps=20"]
    faults = [fault(2, 3), fault(5, 3, "rejoin"), fault(19, 1)]
    run = train(fork_server, tmp_path, layout, *sizes, faults=faults, recipe=f"{__name__}:short_of_memory")

    def passes(step):
        """Their numbers and sizes."""
        return {tuple(map(int, path.name.split("-")[2:])) for path in run.setup.config.output.glob(f"pass-{step}-*")}

    assert passes(2) == passes(20) == {(0, 1), (0, 2)} and passes(4) == {(0, 1), (1, 1)}
    assert [(each["passes"], each["widest_pass"]) for each in run.events("layout")[:3]] == [(1, 1), (1, 2), (2, 1)]
    (warning,) = run.events("warning")
    assert "no loans, pooling or wider passes" in warning["message"] and not run.events("rollback")
    assert [event["rank"] for event in run.events("failure")] == [3, 1]
    run.assert_exact()


@pytest.mark.parametrize("gb_per_second", [1000, *slow(0.001)])
def test_latent_attention_fetches_what_the_link_allows(fork_server, tmp_path, monkeypatch, gb_per_second):
    layout = "parallel={dp: 4, tp: 1, ep: 4, expert_copies: 2, device: cpu, lend_tokens: true}"
    cluster = f"cluster={{inside_gb_per_second: {gb_per_second}, tflops: 0.001}}"
    sizes = ["train.global_batch=4", "train.micro_batch=1", "train.recompute=true", "train.eps=1e-6", "train.steps=20"]
    faults = [fault(2, 2), fault(4, 2, "rejoin"), fault(19, 1, phase="backward")]
    run = train(fork_server, tmp_path, *LATENT, layout, cluster, *sizes, faults=faults)
    assert run.events("layout")[-1]["pooled"] == [0]
    found = []
    monkeypatch.setattr("moe.training.preview.describe_shares", lambda _, shares: found.append(shares) or {})
    preview(run.setup.config, 1, [1], None)
    assert found[-1].fetch_keys == (gb_per_second > 1)
    run.assert_exact()


@pytest.mark.slow
def test_two_sets_of_ranks_share_a_leftover_head_each(fork_server, tmp_path):
    layout = "parallel={dp: 1, tp: 5, device: cpu}"
    run = train(fork_server, tmp_path, layout, "model.num_attention_heads=6", faults=[fault(2, 0, "drain")])
    sets = run.events("layout")[-1]["shared_heads"]["layers.0.attention.heads"]
    assert sorted(sorted(each["shares"]) for each in sets) == [["1", "2"], ["3", "4"]]
    run.assert_exact()


@pytest.mark.slow
def test_a_pipeline_with_pooled_lenders_and_an_elastic_batch(fork_server, tmp_path):
    layout = "parallel={dp: 4, pp: 2, tp: 1, ep: 2, device: cpu, lend_tokens: true}"
    sizes = ["train.global_batch=16", "train.micro_batch=2", "train.elastic_batch=true", "validation.every=2"]
    run = train(fork_server, tmp_path, layout, *sizes, "validation.samples=5", faults=[fault(2, 3, phase="backward")])
    last = run.events("layout")[-1]
    assert last["lent"] and 0 in last["pooled"] and not run.events("rollback")
    assert_as_planned(run, [3])
    run.assert_exact()
