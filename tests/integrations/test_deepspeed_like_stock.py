"""Scripts that know nothing of the plug-in, run on it and on stock DeepSpeed with only their import changed."""

import json

import pytest
import torch
from harness import distance, fault, slow

pytestmark = pytest.mark.timeout(180)
TOLERANCES = {"float32": 1e-5, "half": 2**-9, "bfloat16": 2**-6}
"""For 16 bits, two units in the last place."""


def whole(run):
    return torch.cat([value.flatten().double() for _, value in sorted(run.weights().items())])


def assert_like_stock(run, stock, dtype):
    tolerance = TOLERANCES[dtype]
    assert run.results.keys() == stock.results.keys() and run.weights().keys() == stock.weights().keys()
    for rank, theirs in stock.results.items():
        ours = run.results[rank]
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=tolerance)
        for key in ("steps", "skipped_steps", "scales"):
            assert ours.get(key) == theirs.get(key), key


def assert_finishes(run, stock, lost):
    assert sorted(run.results) == sorted(set(stock.results) - {lost})
    assert {result["steps"] for result in run.results.values()} == {stock.first["steps"]}
    assert all(torch.tensor(result["losses"]).isfinite().all() for result in run.results.values())
    assert run.weights().keys() == stock.weights().keys() and whole(run).isfinite().all()


MOE = ["--moe", "--ep-world-size", "2", "--num-experts", "2", "4", "--residual"]


@pytest.mark.parametrize(
    ("words", "dtype"),
    [
        ([], "half"),
        pytest.param([*MOE, "--stage", "2"], "half", marks=pytest.mark.slow),
        ([*MOE, "--dtype", "fp32"], "float32"),
    ],
)
def test_an_image_classifier(ds, words, dtype):
    """It has dropout, and its dataset draws random numbers too."""
    run, stock = ds.switched("images.py", 2, *words), ds.switched("images.py", 2, *words, stock=True)
    assert_like_stock(run, stock, dtype)
    exact = stock if dtype == "float32" else ds.switched("images.py", 2, *words, "--dtype", "fp32", stock=True)
    for result_of in (whole, lambda each: each.first["scores"]):
        # Adam blows up the rounding of a small gradient, so 16 bits are held to stock's own distance from float32.
        allowed = 1.5 * distance(result_of(stock), result_of(exact)) + TOLERANCES["float32"]
        assert distance(result_of(run), result_of(exact)) <= allowed
    assert_finishes(ds.switched("images.py", 2, *words, faults=[fault(4, 0, phase="backward")]), stock, lost=0)


@pytest.mark.parametrize(
    "case",
    [
        "simple 0 half",
        *slow("simple 1 half", "simple 2 half", "moe 0 half", "moe 1 half"),
        "moe 2 half",
        *slow("pyramid 0 half", "pyramid 0 float32"),
    ],
)
def test_small_mixtures(ds, case):
    words, world = case.split(), 2 if case.startswith("simple") else 4
    run, stock = (ds.switched("small_mixtures.py", world, *words, stock=which) for which in (False, True))
    assert_like_stock(run, stock, words[-1])
    assert distance(whole(run), whole(stock)) <= TOLERANCES[words[-1]]
    assert_finishes(ds.switched("small_mixtures.py", world, *words, faults=[fault(3, 1, phase="dispatch")]), stock, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0, "passes": 1, "ep_size": 1},
        {"stage": 0, "passes": 2, "ep_size": 2, "world": 4},
        {"stage": 1, "passes": 2, "ep_size": 1},
        {"stage": 2, "passes": 1, "ep_size": 2, "world": 4},
        *slow({"stage": 1, "passes": 1, "ep_size": 2}, {"stage": 2, "passes": 2, "ep_size": 1}),
        *slow({"stage": 2, "passes": 2, "ep_size": 1, "world": 3}),
        *slow({"stage": 0, "passes": 2, "ep_size": 2, "dtype": "bfloat16"}),
        *slow({"stage": 2, "passes": 2, "ep_size": 2, "dtype": "bfloat16"}),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_habits_around_a_step(ds, options):
    """Cases 40 to 42, 44 and 46: all that the script reads, and its weights after each step, are stock's."""
    words = ["habits.py", options.get("world", 2), json.dumps(options)]
    one_copy = {"parallel": {"expert_copies": 1}}  # So that each rank has the experts that it has in stock.
    run, stock = ds.switched(*words, ours=one_copy), ds.switched(*words, stock=True)
    for rank, theirs in stock.results.items():
        assert run.results[rank]["read"].keys() == theirs["read"].keys()
        for name, values in theirs["read"].items():
            ours = run.results[rank]["read"][name]
            assert [value is None for value in ours] == [value is None for value in values], name
            flat = [
                torch.cat([torch.zeros(0), *(v.flatten() for v in each if v is not None)]) for each in (ours, values)
            ]
            assert (flat[0] - flat[1]).norm() <= TOLERANCES[options.get("dtype", "float32")] * flat[1].norm(), name
    assert bool(run.warnings("is not trained")) == bool(options["stage"] or "dtype" in options)
