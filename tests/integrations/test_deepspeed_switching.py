"""From stock DeepSpeed to the plug-in in the middle of a run, and back. The reference is an unbroken stock run."""

import functools
import shutil

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import distance, fault, unpack_release
from safetensors.torch import load_file
from switching import TOLERANCE, plugin, released, stock

from moe.cli import main

pytestmark = pytest.mark.timeout(300)
WORLD = 4
DENSE_FILE = "mp_rank_00_model_states.pt"
ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
WARM_UP = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "total_num_steps": 12}}
FUSED = {"optimizer": {"type": "Adam", "params": ADAM}, "scheduler": WARM_UP}
AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}}
FROZEN = ["wide.0.weight", "up.bias"]
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2, "hysteresis": 2}}
OVERFLOWS = [2, 3, 5]
"""The scale falls at step 3 only if the plug-in has got the hysteresis."""

QUICK = {
    "zero0": {"stage": 0, "ep_sizes": [2, 4], "frozen": FROZEN},
    "zero1": {"stage": 1, "ep_sizes": [2, 4], "frozen": FROZEN, "large": True},
    "zero2": {"stage": 2, "optimizer": None, "config": FUSED},
}
SLOW = {
    "zero0-fused": {"stage": 0, "optimizer": None, "config": FUSED},
    "zero0-sgd-unsplit": {"stage": 0, "optimizer": "SGD", "split": False},
    "zero0-thawed": {"stage": 0, "frozen": FROZEN, "thaw": 4},
    "zero0-dense": {"stage": 0, "ep_sizes": []},
    "zero0-autoep": {"stage": 0, "mixtral": True, "optimizer": None, "config": FUSED | AUTOEP},
    "zero1-dense": {"stage": 1, "ep_sizes": []},
    "zero2-autoep": {"stage": 2, "mixtral": True, "optimizer": None, "config": FUSED | AUTOEP},
    "zero2-reordered": {"stage": 2, "zero": {"round_robin_gradients": True, "parameter_alignment": True}},
    "zero0-data-first": {"stage": 0, "ep_sizes": [2, 4], "config": {"use_data_before_expert_parallelism": True}},
    "zero1-data-first": {"stage": 1, "config": {"use_data_before_expert_parallelism": True}},
}
HALF = {
    "zero0-bf16": {"stage": 0, "frozen": FROZEN, "config": BF16},
    "zero0-bf16-fused": {"stage": 0, "frozen": FROZEN, "optimizer": None, "config": FUSED | BF16},
    "zero1-bf16-float32-sums": {"stage": 1, "config": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
    "zero2-bf16": {"stage": 2, "config": BF16},
    "zero0-fp16": {"stage": 0, "overflows": OVERFLOWS, "config": FP16},
    "zero0-fp16-fused": {"stage": 0, "overflows": OVERFLOWS, "optimizer": None, "config": FUSED | FP16},
    "zero1-fp16-static": {"stage": 1, "config": {"fp16": {"enabled": True, "loss_scale": 64}}},
    "zero2-fp16": {"stage": 2, "overflows": OVERFLOWS, "config": FP16},
}
HALF_TOLERANCE = 2e-2
"""Of the order of bfloat16's precision, 2 ** -8, over some steps."""


def save(folder, *steps):
    return {"saves": {step: {"save_dir": folder} for step in steps}}


def load(folder, **options):
    return {"load": {"load_dir": folder, **options}}


def altered(source, folder, **fields):
    """A copy of a checkpoint of step 3, with other `fields` in its dense file."""
    path = shutil.copytree(source, folder) / "global_step3" / DENSE_FILE
    torch.save(torch.load(path, weights_only=False) | fields, path)
    return folder


class Trips:
    """Each case trains for 3 steps on stock, 3 on the plug-in and 3 on stock. Its legs on stock share two jobs."""

    def __init__(self, ds, root, cases):
        self.ds, self.root, self.cases = ds, root, cases
        legs = [case | save(root / name / "stock", 3) for name, case in cases.items()]
        self.unbroken = dict(zip(cases, stock(ds, WORLD, *legs), strict=True))

    def start(self, name):
        """A leg that goes on from stock's step 3."""
        return self.cases[name] | load(self.root / name / "stock")

    @functools.cached_property
    def middle(self):
        """Each also saves as soon as it has loaded."""
        legs = {name: self.start(name) | save(self.root / name / "ours", 3, 6) | {"steps": 6} for name in self.cases}
        return {name: plugin(self.ds, WORLD, leg) for name, leg in legs.items()}

    def back(self, step):
        assert self.middle
        legs = [case | load(self.root / name / "ours", tag=f"global_step{step}") for name, case in self.cases.items()]
        return dict(zip(self.cases, stock(self.ds, WORLD, *legs), strict=True))


@pytest.fixture(scope="module")
def quick(ds, tmp_path_factory):
    return Trips(ds, tmp_path_factory.mktemp("quick"), QUICK)


def assert_round_trips(trips):
    for name, last in trips.back(6).items():
        middle, unbroken = trips.middle[name], trips.unbroken[name]
        print(f"{name}: weights differ by {last.difference(unbroken):.1e}")
        assert middle["note"] == (3, {1: "a"}) and last["note"] == (6, {1: "a"})
        assert not middle.warnings() and not middle.warnings("stock DeepSpeed can load")
        middle.assert_follows(unbroken, range(3, 6))
        last.assert_follows(unbroken, range(6, 9))


def test_stock_then_the_plugin_then_stock_equals_an_unbroken_run(quick):
    assert_round_trips(quick)


@pytest.mark.slow
def test_so_it_does_with_other_models_optimizers_and_layouts(ds, tmp_path):
    assert_round_trips(Trips(ds, tmp_path, SLOW))


@pytest.mark.slow
def test_so_it_does_under_zero3(ds, tmp_path):
    """Stock's own tool reads the plug-in's files, and the plug-in reads stock's under another stage."""
    zero = {"sub_group_size": 1000, "stage3_param_persistence_threshold": 0}
    trips = Trips(ds, tmp_path, {"zero3": {"stage": 3, "ep_sizes": [], "frozen": FROZEN, "zero": zero}})
    middle, unbroken = trips.middle["zero3"], trips.unbroken["zero3"]
    assert not middle.warnings()
    middle.assert_follows(unbroken, range(3, 6))
    trips.back(6)["zero3"].assert_follows(unbroken, range(6, 9))
    converted = get_fp32_state_dict_from_zero_checkpoint(str(tmp_path / "zero3" / "ours"))
    torch.testing.assert_close(dict(converted), middle.weights(), rtol=0, atol=0)
    plugin(ds, 3, trips.start("zero3") | {"stage": 2}).assert_follows(unbroken, range(3, 9))
    plugin(ds, 2, trips.cases["zero3"] | load(tmp_path / "zero3" / "ours")).assert_follows(unbroken, range(6, 9))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_half_precision_state_passes_through_bit_for_bit(ds, tmp_path):
    """The plug-in sums gradients in float32, so its own steps round differently from stock's."""
    trips = Trips(ds, tmp_path, HALF)
    trained = trips.back(6)
    for name, last in trips.back(3).items():
        unbroken = trips.unbroken[name]
        print(f"{name}: after the plug-in's steps, weights differ by {trained[name].difference(unbroken):.1e}")
        warnings, unscaled = trips.middle[name].warnings(""), name.startswith("zero0-fp16")
        assert len(warnings) == 3 * unscaled  # One at the start, and one for each direction.
        assert sum("those of a plain torch loop" in warning for warning in warnings) == unscaled
        assert sum("without having scaled the loss" in warning for warning in warnings) == 2 * unscaled
        assert unbroken["counters"][2] == len(HALF[name].get("overflows", ()))
        last.assert_follows(unbroken, range(3, 9), tolerance=0)
        trips.middle[name].assert_follows(unbroken, range(3, 6), tolerance=HALF_TOLERANCE)
        trained[name].assert_follows(unbroken, range(6, 9), tolerance=HALF_TOLERANCE)


def test_the_survivors_save_for_all_the_ranks_of_the_launch(ds, quick, tmp_path):
    """Rank 0 is lost in a step, and rank 2 while it writes stock's files."""
    leg = quick.start("zero1") | save(tmp_path, 6) | {"steps": 6, "dies_writing": 2}
    leg["ours"] = {"parallel": {"expert_copies": 3}}
    middle = plugin(ds, WORLD, leg, [fault(2, 0)])
    assert len(middle.ranks) == 2 and not list(tmp_path.glob("*/.*"))
    (last,) = stock(ds, WORLD, QUICK["zero1"] | load(tmp_path))
    last.assert_follows(quick.unbroken["zero1"], range(6, 9))


@pytest.mark.parametrize(
    ("name", "world", "changes"),
    [
        ("zero1", 3, {"stage": 0, "ep_sizes": [1, 1]}),
        ("zero0", 2, {"stage": 2, "ep_sizes": [2, 4], "reverse": True}),
    ],
)
def test_stock_files_load_on_other_ranks_and_stages(ds, quick, name, world, changes):
    run = plugin(ds, world, quick.start(name) | changes)
    assert not run.warnings()
    run.assert_follows(quick.unbroken[name], range(3, 9))


def test_a_load_that_does_not_fit_is_refused_and_changes_nothing(ds, quick, tmp_path):
    broken = {name: tmp_path / name / "global_step3" for name in ("torn", "zero3")}
    shutil.copytree(quick.root / "zero1" / "stock", tmp_path / "torn")
    (broken["torn"] / "zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    broken["zero3"].mkdir(parents=True)
    (broken["zero3"] / f"zero_pp_rank_0_{DENSE_FILE}").touch()
    refused = {
        "tensor or pipeline": {"load_dir": altered(tmp_path / "torn", tmp_path / "sliced", mp_world_size=2)},
        "zero_pp_rank_2_mp_rank_00_optim_states.pt: No such file": {"load_dir": tmp_path / "torn"},
        f"zero_pp_rank_0_{DENSE_FILE}: ": {"load_dir": tmp_path / "zero3", "tag": "global_step3"},
        "other parameter groups than this script's; pass load_opt": {"load_dir": quick.root / "zero0" / "stock"},
    }
    leg = quick.start("zero2") | {"ep_sizes": [4, 4], "refused": list(refused.values())}
    run = plugin(ds, 1, leg)
    for words, refusal in zip(refused, run["refusals"], strict=True):
        assert words in refusal
    run.assert_follows(quick.unbroken["zero2"], range(3, 9))


@pytest.mark.slow
def test_what_does_not_come_over_is_named(ds, quick, tmp_path):
    start, unbroken = quick.start("zero1"), quick.unbroken["zero1"]
    other = plugin(ds, 1, start | {"optimizer": "SGD"}, status="refused")
    assert "kept ['exp_avg', 'exp_avg_sq'], and this one keeps ['momentum_buffer']" in other.job.outcome.message

    shutil.copytree(start["load"]["load_dir"], tmp_path / "bare", ignore=shutil.ignore_patterns("*optim_states.pt"))
    afresh = plugin(ds, 1, start | load(tmp_path / "bare"))
    assert len(afresh.warnings("the optimizer starts afresh")) == 1
    assert afresh["rates"] == {step: unbroken["rates"][step] for step in range(3, 9)}
    assert afresh.difference(unbroken) > 1000 * TOLERANCE  # So the other tests would notice lost moments.

    start |= load(altered(start["load"]["load_dir"], tmp_path / "unscheduled", lr_scheduler=None))
    leg = start | save(tmp_path / "ours", 3) | {"split": False, "steps": 3, "config": {"gradient_clipping": 0.5}}
    unsplit = plugin(ds, 1, leg)
    assert len(unsplit.warnings("the schedule starts afresh")) == 1
    assert len(unsplit.warnings("its gradient_clipping is 0.0")) == 1
    assert len(unsplit.warnings("stock ZeRO needs the experts in parameter groups of their own")) == 1


@pytest.mark.slow
def test_a_weight_that_was_frozen_keeps_its_own_count_of_updates(ds, quick, tmp_path):
    """Under ZeRO-0, stock can load a checkpoint into a script that trains more of the model."""
    thawed = quick.start("zero0") | {"frozen": []}
    middle = plugin(ds, WORLD, thawed | save(tmp_path, 6) | {"steps": 6})
    assert len(middle.warnings("it lacks moments of wide.0.weight")) == 1
    unbroken, last = stock(ds, WORLD, thawed, thawed | load(tmp_path))
    last.assert_follows(unbroken, range(6, 9))
    plugin(ds, 2, thawed | load(tmp_path)).assert_follows(unbroken, range(6, 9))


@pytest.mark.slow
def test_frozen_weights_are_excluded_and_a_model_may_differ_if_asked(ds, quick, tmp_path):
    case, unbroken = QUICK["zero1"], quick.unbroken["zero1"]
    saves = {3: {"save_dir": tmp_path, "exclude_frozen_parameters": True}}
    ours = plugin(ds, WORLD, case | {"saves": saves, "steps": 3})
    assert len(ours.warnings("exclude_frozen_parameters applies only to stock's files")) == 1
    theirs = {3: saves[3] | {"save_dir": tmp_path / "stock"}}
    lenient = case | load(tmp_path, load_module_strict=False)
    _, last = stock(ds, WORLD, case | {"saves": theirs, "steps": 3}, lenient)
    last.assert_follows(unbroken, range(3, 9))
    files = [torch.load(f / "global_step3" / DENSE_FILE, weights_only=False) for f in (tmp_path, tmp_path / "stock")]
    assert files[0]["module"].keys() == files[1]["module"].keys() and "wide.0.weight" not in files[0]["module"]

    grown = plugin(ds, 2, lenient | {"new_head": True, "steps": 4, "refused": [{"load_dir": tmp_path}]})
    assert "holds another model: offset is missing" in grown["refusals"][0]
    assert len(grown.warnings("it lacks moments of offset")) == 1
    assert len(grown.warnings("extra state is not loaded: noted._extra_state")) == 1
    grown.assert_follows(unbroken, range(3, 4))


@pytest.mark.slow
def test_the_later_save_under_one_tag_is_the_one_that_counts(ds, quick, tmp_path, capsys):
    case, unbroken = QUICK["zero2"], quick.unbroken["zero2"]

    def until(step):
        return case | {"steps": step, "saves": {step: {"save_dir": tmp_path / "saved", "tag": "last"}}}

    plugin(ds, WORLD, until(0))
    stock(ds, WORLD, until(3) | load(tmp_path / "saved"))
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 2
    last = plugin(ds, 2, until(9) | load(tmp_path / "saved"))
    last.assert_follows(unbroken, range(3, 9))
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert "wrote step 9" in capsys.readouterr().out
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), last.weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_elastic_checkpoint_loads(ds, tmp_path):
    case = QUICK["zero2"] | {"zero": {"elastic_checkpoint": True}}
    (unbroken,) = stock(ds, WORLD, case | save(tmp_path, 3))
    plugin(ds, 2, case | load(tmp_path)).assert_follows(unbroken, range(3, 9))


@pytest.mark.slow
def test_a_checkpoint_of_the_release_loads_and_then_goes_to_stock(ds, quick, tmp_path):
    unpack_release("76f2ea6", tmp_path)
    case = QUICK["zero2"]
    released(ds, tmp_path, 2, case | save(tmp_path / "old", 3) | {"steps": 3})
    assert not list(tmp_path.glob("old/*/*optim_states.pt"))  # So it really was the release.
    middle = plugin(ds, WORLD, case | load(tmp_path / "old") | save(tmp_path / "new", 6) | {"steps": 6})
    assert not middle.warnings()
    (last,) = stock(ds, WORLD, case | load(tmp_path / "new"))
    last.assert_follows(quick.unbroken["zero2"], range(6, 9))


def assert_same_model(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert (ours[key].shape, ours[key].dtype) == (value.shape, value.dtype), key
        assert distance(ours[key], value) <= TOLERANCE, key


@pytest.mark.parametrize(
    ("model", "backend"),
    [("layers", "gloo"), pytest.param("autoep", "stand_in", marks=pytest.mark.slow)],
    indirect=["backend"],
)
def test_the_whole_model_is_saved_as_stock_saves_it_from_one_rank(ds, tmp_path, model):
    def leg(name, ep_size):
        file = {"save_dir": tmp_path / name, "exclude_frozen_parameters": True}
        case = QUICK["zero2"] | {"frozen": FROZEN, "ep_sizes": [ep_size] * 2, "steps": 3, "weights_file": file}
        autoep = {"expert_parallel": AUTOEP["expert_parallel"] | {"autoep_size": ep_size}}
        return case | {"mixtral": True, "config": FUSED | autoep} if model == "autoep" else case

    (reference,) = stock(ds, 1, leg("stock", 1))
    spread = plugin(ds, WORLD, leg("spread", 2), [fault(3, 0, phase="backward")])
    whole = plugin(ds, 2, leg("whole", 1))
    for name in ("spread", "whole"):
        assert_same_model(*(torch.load(tmp_path / each / "pytorch_model.bin") for each in (name, "stock")))
    assert_same_model(whole["state_dict"], reference["state_dict"])
    assert "module_state_dict would lack the experts of other ranks" in spread["state_dict"]
