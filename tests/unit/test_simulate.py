"""The goodput simulator, against probability, brute force and the published study."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe.cli import main
from moe.cli.study import read_study
from moe.placement.estimate import place_experts
from nonuniform.config.loader import read_config
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.failures import failure_history, states
from nonuniform.simulator.policies import POLICIES, SHOWN, run_damaged
from nonuniform.simulator.simulator import simulate, time_kept
from nonuniform.simulator.study import Failures
from nonuniform.simulator.trace import read_trace

PAPER = Path(__file__).parents[2] / "configs" / "simulate" / "ntp_paper.yaml"
MOE = [
    "model={hidden_size: 1024, num_hidden_layers: 4, num_attention_heads: 8, vocab_size: 512}",
    "model.intermediate_size=512",
    "model.num_experts=12",
    "data.seq_len=1024",
    "train={global_batch: 100, micro_batch: 2}",
    "cluster.gpus=64",
    "parallel={tp: 2, pp: 2, ep: 8}",
]


def model(*overrides, config=PAPER):
    study, _ = read_study(read_config(config, overrides))
    return CostModel(study, study.cluster.resolve(), place_experts)


def losses(*overrides):
    results = simulate(model(*overrides), {name: POLICIES[name] for name in (*SHOWN, "nonuniform_timed")}).policies
    return {name: 1 - result.goodput for name, result in results.items()}


def record(node, day, kind, **more):
    return {"node_id": node, "event_time": day, "event_type": f"fault_{kind}", **more}


def test_the_published_losses_come_out():
    lost = losses()
    damaged_domains = 1 - (1 - 0.004) ** 32
    # Packed eight to a replica, with the last replica partly filled.
    assert lost["drop_replica"] == pytest.approx(damaged_domains + 3.5 / 1024, abs=0.002)
    assert lost["ntp"] == pytest.approx(lost["drop_replica"] / 8, abs=0.002)  # One sequence of eight each.
    assert 0.11 < lost["drop_replica"] < 0.13 and lost["ntp"] < 0.03 and lost["ntp_boost"] < 0.01
    assert lost["nonuniform_boost"] < 0.01 and lost["nonuniform_elastic"] <= lost["nonuniform"]
    assert 0.004 < lost["nonuniform"] < min(lost["ntp"], 0.015) and lost["nonuniform_timed"] == lost["nonuniform"]


def test_without_lending_or_with_a_slow_link_the_slowest_stage_sets_the_pace():
    def lost(*overrides):
        cost = model("failures.samples=5", *overrides)
        return 1 - simulate(cost, {"ours": POLICIES["nonuniform"]}).policies["ours"].goodput

    assert lost("parallel.lend_tokens=false") > 0.1
    assert lost("cluster.across_gb_per_second=0.01", "parallel.lend_tokens=true") >= lost(
        "cluster.across_gb_per_second=0.01"
    )


@pytest.mark.slow
def test_deepseek_v3_on_racks_loses_at_most_two_percent():
    cost = model(config=PAPER.with_name("deepseek_v3_nvl72.yaml"))
    assert 0.98 <= simulate(cost, {"ours": POLICIES["nonuniform"]}).policies["ours"].goodput < 0.996


@pytest.mark.parametrize(
    "config, overrides, goodputs",
    [
        ("ntp_paper", ["failures.samples=10"], [0.8118785654, 0.875, 0.8904347826, 0.9831054687, 0.9980641027]),
        ("month_100k", ["failures.samples=3"], [0.6718249357, 0.6997238125, 0.6992860142, 0.7070598706, 0.7081943126]),
        (None, [*MOE, "failures={failed_fraction: 0.05, samples: 10}"],
         [0.7411759204, 0.592, 0.7272727273, 0.6706604171, 0.6815953896]),
        pytest.param("deepseek_v3_nvl72", ["failures.samples=10"],
                     [0.7486841562, 0.740625, 0.7901234568, 0.993112177, 0.9956163194], marks=pytest.mark.slow),
    ],
)  # fmt: skip
def test_the_policies_that_restart_have_their_released_figures(config, overrides, goodputs):
    cost = model(*overrides, config=config and PAPER.with_name(f"{config}.yaml"))
    results = simulate(cost, {name: policy for name, policy in POLICIES.items() if not policy.live}).policies
    assert [result.goodput for result in results.values()] == pytest.approx(goodputs, abs=1e-9)


def test_boost_without_headroom_changes_nothing():
    lost = losses("power.max_power=1", "failures.samples=5")
    assert lost["ntp_boost"] == lost["ntp"] and lost["nonuniform_boost"] == lost["nonuniform"]


@pytest.mark.parametrize("source", ["{failed_fraction: 0}", "{per_gpu_day: 0}"])
def test_nothing_is_lost_without_failures(source):
    assert set(losses(f"failures={source}", "failures.samples=2", "train.global_batch=1000").values()) == {0}


def test_one_failure_by_hand():
    cost, down = model(), np.arange(32768) == 1000
    slower = cost.replica[31].compute / cost.replica[32].compute

    def throughput(name):
        return run_damaged(cost, POLICIES[name], down, spare_gpus=32).throughput

    assert throughput("drop_replica") == pytest.approx(127 / 128)
    assert throughput("ntp") == pytest.approx(1023 / 1024)
    assert throughput("spares") == 1
    bubble = 7 / 12
    assert throughput("restart") == pytest.approx((8 + bubble) / (9 + bubble), abs=0.002)
    whole = run_damaged(model("parallel.lend_tokens=false"), POLICIES["nonuniform"], down).throughput
    assert whole == pytest.approx((8 + bubble) / (8 * slower + bubble), abs=0.002)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.floats(0, 1), st.integers(0, 99), st.sampled_from([1, 2, 8]), st.booleans())
def test_any_damage_costs_something_and_no_damage_nothing(fraction, seed, radius, overlap):
    failures = f"failures={{failed_fraction: {fraction:f}, seed: {seed}, gpus_per_failure: {radius}, samples: 2}}"
    with np.errstate(all="raise", under="ignore"):
        simulation = simulate(model(*MOE, failures, f"parallel.overlap={overlap}", config=None))
    for name, result in simulation.policies.items():
        assert all(0 <= share <= 1 for share in result)
        if not POLICIES[name].boost and POLICIES[name].survivors != "replace":  # Nothing makes up for a lost GPU.
            assert (result.goodput < 1) == simulation.failed.any(), name
            assert result.goodput == 0 or simulation.failed.min() < 1, name
        assert POLICIES[name].elastic or result.batch in (0, 0.5, 1)  # The whole batch, or no step at all.


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 199), st.integers(0, 40), max_size=8), st.integers(0, 30))
def test_stalls_match_a_second_by_second_replay(stalls, checkpoint_every):
    work = saved = stalled_until = 0
    for second in range(200):
        if second in stalls:
            stalled_until = max(stalled_until, second + stalls[second])
            work = saved if checkpoint_every else work
        if second >= stalled_until:
            work += 1
            saved = work if work - saved == checkpoint_every else saved
    starts, lengths = (np.array(list(each), float) for each in (stalls, stalls.values()))
    assert time_kept(starts, lengths, 200, checkpoint_every) == pytest.approx(work / 200)


def test_rates_default_to_llama_3s():
    failures = Failures(days=540)
    history = failure_history(failures, 16384)
    assert len(history.within(history.starts)) == pytest.approx(4190, rel=0.05)
    repairs = history.ends - history.starts
    hardware = repairs > 1
    assert hardware.mean() == pytest.approx(0.78, abs=0.02) and repairs[~hardware] == pytest.approx(3 / 24)
    assert (repairs[hardware].min(), repairs[hardware].max()) == pytest.approx((3, 5), abs=0.01)
    down = [mask.sum() for mask in states(failures, 16384, history)]
    assert np.mean(down) == pytest.approx(419 / 54 * (0.78 * 4 + 0.22 / 8), rel=0.07)  # Little's law.
    assert history.down(0).sum() > 10  # The run does not start on a new cluster.


def test_restarts_cost_what_renewal_theory_says():
    cost = model("failures={days: 1000, samples: 1}")
    result = simulate(cost, {"drop": POLICIES["drop_replica"]}).policies["drop"]
    rate = 2 * 419 / 54 / 86400
    expected = np.exp(-rate * 300) * rate * 600 / np.expm1(rate * 600)
    assert result.goodput / (1 - result.degraded) == pytest.approx(expected, abs=0.003)


@pytest.fixture
def trace(tmp_path):
    records = [
        record("a", 1, "start", fault_type={"Class": "GPU"}),
        record("a", 2, "start", fault_type={"Class": "NIC"}),  # On a node that is down already.
        record("a", 3, "end", fault_type={"Class": "NIC"}),
        record("a", 5, "end", fault_type={"Class": "GPU"}),
        record("b", 6, "end"),  # No length, and out of order.
        record("b", 6, "start"),
        record("c", 0.5, "end"),  # Began before the trace.
        record("c", 9, "start"),  # Never ends.
        record("d", 10, "start"),
    ]
    path = tmp_path / "pannes [red] é.json"
    path.write_bytes(json.dumps(records, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_a_trace_is_paired_up(trace):
    faults = read_trace(trace)
    assert sorted(zip(faults.starts, faults.ends, strict=True)) == [(0, 0.5), (1, 5), (2, 3), (6, 6), (9, 10), (10, 10)]


@pytest.mark.parametrize("node", ["a ", "A", "b", "a"])
def test_an_end_without_a_start_is_named_once(capsys, tmp_path, node):
    records = [record("a", 1, "start"), record("a", 2, "end"), record("b", 9, "start"), record("b", 10, "end")]
    (path := tmp_path / "trace.json").write_text(json.dumps(records))
    read_trace(path)
    assert capsys.readouterr().err == ""
    path.write_text(json.dumps([*records, record(node, 3, "end")]))
    words = ["simulate", str(PAPER), "cluster.gpus=512", "train.global_batch=16", "failures={samples: 3}"]
    assert main([*words, f"failures.trace={path}", "--json"]) == 0
    assert capsys.readouterr().err.count(f"fault_end at [4] (node_id {node!r}, day 3)") == 1


@pytest.mark.parametrize("gpus, tolerance", [(40, 1e-9), (40_000, 0.03)])
def test_a_trace_keeps_its_share_of_nodes_down_at_any_scale(trace, gpus, tolerance):
    failures = Failures(trace=trace, trace_nodes=5, gpus_per_failure=8)
    down = [mask.mean() for mask in states(failures, gpus, failure_history(failures, gpus))]
    assert np.mean(down) == pytest.approx((4 + 0.5 + 1) / 50, rel=tolerance)


def test_a_name_that_the_locale_cannot_write_is_escaped(monkeypatch, trace):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    words = ["simulate", str(PAPER), "cluster.gpus=512", "train.global_batch=16", "failures={samples: 3}"]
    assert main([*words, f"failures.trace={trace}"]) == 0
    assert rb"\xe9" in output.buffer.getvalue()


def test_the_command_prints_a_table_with_its_assumptions_and_draws(capsys, trace, tmp_path):
    words = ["simulate", str(PAPER), "cluster.gpus=512", "train.global_batch=16", "failures={samples: 3}"]
    assert main([*words, f"failures.trace={trace}", "--plot", str(tmp_path / "plot.svg")]) == 0
    shown = capsys.readouterr().out
    assert (
        all(name in shown for name in SHOWN)
        and "repack" not in shown.split("Simulated")[0]
        and "assumed, not measured" in shown
    )
    assert "pannes[red]é.json" in "".join(shown.split())
    assert "Goodput lost" in (tmp_path / "plot.svg").read_text()
    assert main([*words, "--json"]) == 0
    policies = json.loads(capsys.readouterr().out)["policies"]
    assert set(policies) == set(POLICIES) and all(0 < each["goodput"] <= 1 for each in policies.values())


@pytest.mark.parametrize(
    "override, named",
    [
        ("failures.failed_fraction=1.5", "failures.failed_fraction"),
        ("failures.trace=x.json", "set one to null"),
        ("failures={trace: missing.json}", "missing.json"),
        ("failures={per_gpu_day: 100}", "the limit is"),
        ("failures={hardware_repair_days: [5, 3]}", "hardware_repair_days"),
        ("cluster.gpus=100", "at least 256"),
        ("cluster.gpus=1e12", "cluster.gpus"),
        ("cluster.memory_gb=10", "cluster.memory_gb"),
        ("cluster.domain=72", "cluster.domain"),
        ("train.global_batch=100", "train.global_batch"),
        ("parallel.ep=64", "no experts"),
        ("parallel.pp=9", "parallel.interleave"),
        ("parallel.degrees.mlp=5", "parallel.degrees.mlp"),
        ("parallel.state_copies=1", "parallel.state_copies"),
        ("--policies=ntp,ours", "nonuniform_repack"),
        ("--plot=plot.bmp", "--plot"),
    ],
)
def test_bad_studies_are_refused(capsys, override, named):
    assert main(["simulate", str(PAPER), override]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, named",
    [
        ("", "not valid JSON"),
        ("[]", "covers no time"),
        ("{}", "the top level"),
        ("[" * 100_000, "not valid JSON"),
        (json.dumps([record("a", float("nan"), "start")]), "[0].event_time"),
        (json.dumps([record("a", 1, "start"), record("a", 2, "over")]), "[1].event_type"),
    ],
    ids=range(6),
)
def test_bad_traces_are_refused(capsys, tmp_path, text, named):
    (path := tmp_path / "trace.json").write_text(text)
    assert main(["simulate", str(PAPER), "failures={}", f"failures.trace={path}"]) == 2
    message = capsys.readouterr().err
    assert named in message and "trace.json" in message
