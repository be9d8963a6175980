"""Weighted mixtures: the shares, the order, and their config."""

import json
from itertools import pairwise

import numpy as np
import pytest
from harness import configure
from test_data import cache_folder, save, write  # noqa: F401

from moe.data import Samples, prepare_tokens
from moe.data.mixture import MixedSamples, Mixture, Source, choose, shares
from moe.training.prepare import _check_same_run
from moe.training.setup import Setup
from nonuniform.errors import InputError


def counting(folder, weights, sizes):
    """Sample i of source s, at a length of 1, starts with 10,000 s + i."""
    files = [save(folder / f"{index}.npy", 10_000 * index + np.arange(size + 1)) for index, size in enumerate(sizes)]
    return Mixture(tuple(Source(f.stem, weight, prepare_tokens(f)) for f, weight in zip(files, weights, strict=True)))


def sources(*each):
    return f"data.sources={json.dumps(each, default=str)}"


@pytest.mark.parametrize("weights", [[1], [7, 3], [1, 1, 1], [997, 2, 1], list(range(1, 257))], ids=len)
def test_every_source_is_near_its_share_after_every_sample(weights):
    chosen = choose(weights, range(3000))
    counts = np.cumsum(np.eye(len(weights), dtype=int)[chosen], axis=0)
    due = np.outer(np.arange(1, 3001), weights) / sum(weights)
    assert np.abs(counts - due).max() <= np.ceil(np.log2(len(weights))) / 2 + 1e-9
    assert shares(weights, range(1234, 3000)) == list(map(range, counts[1233], counts[-1]))


def test_far_positions_and_lopsided_weights_are_exact():
    assert list(map(len, shares([7, 3], range(10**17, 10**17 + 10)))) == [7, 3]
    assert choose([10**30, 1], range(10**30 // 2 - 1, 10**30 // 2 + 2)).tolist() == [0, 1, 0]


def test_the_order_never_changes(tmp_path):
    """Checkpoints hold only a position, so another order would repeat and skip samples on resume."""
    samples = MixedSamples(counting(tmp_path, [0.5, 0.3, 0.2], [99, 99, 99]), 1, True, 0)
    assert samples.batch(range(8))[:, 0].tolist() == [17, 10080, 63, 20088, 66, 10070, 15, 20019]


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_source_goes_through_its_own_epochs_however_the_run_is_sliced(tmp_path, shuffle):
    sizes = [50, 50, 4]
    samples = MixedSamples(counting(tmp_path, [5, 3, 2], sizes), 1, shuffle, 3)
    whole = samples.batch(range(1000))
    slices = [samples.batch(range(*pair)) for pair in pairwise([0, 0, 1, 8, 333, 1000])]
    assert np.array_equal(np.concatenate(slices), whole) and (whole[:, 1] == whole[:, 0] + 1).all()
    source, sample = np.divmod(whole[:, 0], 10_000)
    epochs = [sample[source == index].reshape(-1, size) for index, size in enumerate(sizes)]
    assert [len(each) for each in epochs] == [10, 6, 50]
    assert all((np.sort(each) == np.arange(each.shape[1])).all() for each in epochs)
    assert np.array_equal(epochs[0][0], epochs[1][0]) != shuffle
    assert len(set(whole[: len(samples), 0])) == len(set(whole[: len(samples) + 1, 0])) == len(samples)
    assert [each.tokens for each in samples.totals(range(8, 21))] == np.bincount(source[8:21]).tolist()


def test_one_source_is_read_like_a_path(tmp_path):
    mixture = counting(tmp_path, [0.2], [30])
    alone = Samples(mixture.sources[0].tokens, 2, True, 5)
    assert np.array_equal(MixedSamples(mixture, 2, True, 5).batch(range(40)), alone.batch(range(40)))


def test_sources_have_formats_and_held_out_ends_of_their_own(tmp_path):
    write(tmp_path / "code/a.jsonl", json.dumps({"content": "c" * 75 + "C" * 25}))
    write(tmp_path / "web.bin", np.repeat([7, 8], [150, 50]).astype("<u2").tobytes())
    code = {"path": tmp_path / "code", "weight": 1, "text_key": "content", "name": "code"}
    web = {"path": [tmp_path / "web.bin"], "weight": 3, "dtype": "uint16"}
    setup = configure(tmp_path / "run", sources(code, web), "validation={every: 2, fraction: 0.25}")
    setup = Setup.model_validate_json(setup.model_dump_json())
    training, held_out = (MixedSamples(tokens, 10, True, 0) for tokens in (setup.tokens, setup.validation))
    assert set(training.batch(range(100)).flat) == {ord("c"), 7}
    assert set(held_out.batch(range(100)).flat) == {ord("C"), 8}
    assert training.names == ["code", str(tmp_path / "web.bin")] and training.totals(range(4)) == [(10, 10), (30, 30)]


def test_a_resume_needs_the_same_tokens_and_shares_but_not_the_same_names(tmp_path):
    a, b, copy = (write(tmp_path / name, name[0] * 50) for name in ("a", "b", "b-copy"))

    def mixed(*pairs):
        return configure(tmp_path / "run", sources(*({"path": path, "weight": weight} for path, weight in pairs)))

    saved = mixed((a, 0.7), (b, 0.3))
    _check_same_run(saved, mixed((a, 70), (copy, 30)))
    for other in (mixed((a, 0.6), (b, 0.4)), mixed((b, 0.7), (a, 0.3)), configure(tmp_path / "run", f"data.path={a}")):
        with pytest.raises(InputError, match=r"another run.*data\.sources"):
            _check_same_run(saved, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["data.path=a"], "data.path and data.sources are both set"),
        (["data.sources=[]"], "data.sources: .*at least 1"),
        ([sources(*[{"path": "a", "weight": 1}] * 257)], "data.sources: .*at most 256"),
        (["data.sources.1.weight=0"], r"data.sources\[1\].weight: .*greater than 0"),
        (["data.sources.1.path=a"], "two sources named a"),
        (["data.sources.1.path=gone"], r"data.sources\[1\].path: gone does not exist"),
        (["data.sources.1.dtype=uint16"], r"data.sources\[1\].dtype is uint16, but"),
        (["data.sources.1.text_key=body"], r"data.sources\[1\].text_key is set, but"),
        (["data.dtype=uint16"], "data.dtype is uint16, but"),
        (["data.seq_len=60"], r"data.sources\[1\].path: b is too short"),
        (["validation={every: 1, fraction: 0.15}"], "validation.fraction of the data is too short.* in b,"),
    ],
)
def test_bad_mixtures_are_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a", "a" * 100)
    write(tmp_path / "b", "b" * 50)
    with pytest.raises(InputError, match=message):
        configure("run", sources({"path": "a", "weight": 1}, {"path": "b", "weight": 1}), *options)
