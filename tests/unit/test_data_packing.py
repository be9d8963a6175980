"""Packing by document, and the index of samples."""

import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from chats import END, save_tokenizer, word, write_rows
from harness import configure

from moe.data import Samples, index, packing, prepare_tokens
from moe.data.index import indexed, split_between_documents
from moe.data.mixture import samples_of
from moe.data.packing import Rules, best_fit
from moe.data.reader import TokenReader
from nonuniform.errors import InputError, JobError

DOCUMENTS = "data.packing=documents"


def numbered(tmp_path, lengths):
    """Ids whose values are their positions plus 1, but for the 0 that ends each document."""
    ids = np.arange(1, sum(lengths) + 1, dtype=np.int32)
    ids[np.cumsum(lengths) - 1] = 0
    np.save(tmp_path / "ids.npy", ids)
    return prepare_tokens(tmp_path / "ids.npy"), ids


def packed(tokens, seq_len, shuffle=False):
    return Samples(indexed(tokens, Rules(seq_len, True, False, 0), None, "ids"), seq_len, shuffle, 0)


def pieces_of(batch):
    """Each piece's inputs and counted targets."""
    for ids, counted, documents in zip(*batch, strict=True):
        for number in np.unique(documents[documents >= 0]):
            yield ids[:-1][documents == number].tolist(), ids[1:][counted & (documents == number)].tolist()


@pytest.mark.parametrize("seed", range(30))
def test_every_target_comes_once_and_no_document_that_fits_is_cut(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(packing, "WINDOW_TOKENS", int(random.choice([1, 7, 100, 10**6])))
    monkeypatch.setattr(packing, "WINDOW_SAMPLES", int(random.integers(1, 5)))
    seq_len = int(random.choice([1, 2, 5, 16, 33]))
    edges = [1, 2, seq_len, seq_len + 1, seq_len + 2, 2 * seq_len + 1, 2 * seq_len + 2, 9 * seq_len]
    lengths = random.permutation([*random.integers(1, seq_len + 3, 40), *random.choice(edges, 20)])
    tokens, ids = numbered(tmp_path, lengths)
    samples = packed(tokens, seq_len, shuffle=seed % 2)
    batch = samples.read(range(len(samples)))

    expected = Counter()
    for document in np.split(ids, np.cumsum(lengths)[:-1]):
        for start in range(0, len(document) - 1, seq_len):
            expected[tuple(document[start : start + seq_len + 1])] += 1
    pieces = [(inputs, targets) for inputs, targets in pieces_of(batch)]
    assert Counter((inputs[0], *targets) for inputs, targets in pieces) == expected
    assert all(inputs[1:] in (targets, targets[:-1]) for inputs, targets in pieces)
    assert not batch.counted[batch.documents < 0].any()
    assert samples.tokens.index.cuts == sum(max(length - 2, 0) // seq_len for length in lengths)

    positions = range(int(random.integers(len(samples))), 2 * len(samples) + 3)
    part = samples.read(positions)
    assert samples.totals(positions) == [(part.counted.sum(), (part.documents >= 0).sum())]
    assert np.array_equal(samples.batch(positions[2:4]), part.ids[2:4])


@pytest.mark.parametrize("seed", range(10))
def test_best_fit_overfills_nothing_and_leaves_no_two_samples_that_could_be_one(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, random.integers(3, 102), 500)
    samples = best_fit(lengths, 101)
    filled = np.sort(np.bincount(samples, lengths))
    assert filled[0] > 0 and filled[-1] <= 101 and filled[0] + filled[1] > 101
    assert np.all(np.diff(np.unique(samples, return_index=True)[1]) > 0)


def test_the_rules_are_those_that_checkpoints_rely_on(tmp_path):
    assert (packing.WINDOW_TOKENS, packing.WINDOW_SAMPLES, packing.MOST_WINDOW_TOKENS) == (2**22, 128, 2**25)
    batch = packed(numbered(tmp_path, [2, 4, 1, 8, 3])[0], 5).read(range(3))
    assert batch.ids.tolist() == [[1, 0, 3, 4, 5, 0], [8, 9, 10, 11, 12, 13], [13, 14, 0, 16, 17, 0]]


def test_fill_and_memory_do_not_depend_on_the_amount_of_data(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_TOKENS", 1 << 17)
    peaks = []
    for documents in (4_000, 30_000):
        lengths = np.random.default_rng(0).lognormal(4.5, 1.0, documents).astype(int) + 2
        tokens, _ = numbered(tmp_path, lengths)
        reader = TokenReader(tokens)  # Its first check reads up to 16 MB at once.
        monkeypatch.setattr(
            index, "TokenReader", lambda file, own=reader: own if file.path == own.path else TokenReader(file)
        )
        tracemalloc.start()
        samples = packed(tokens, 512)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert samples.totals(range(len(samples)))[0].tokens > 0.99 * 512 * len(samples)
    assert peaks[1] < 1.5 * peaks[0]


def test_totals_read_no_token_and_a_damaged_index_is_found(tmp_path, monkeypatch):
    tokens, _ = numbered(tmp_path, [3, 4, 5, 6] * 5)
    samples = packed(tokens, 8)
    right = samples.totals(range(len(samples)))
    with monkeypatch.context() as patch:
        patch.setattr(TokenReader, "read", None)
        patch.setattr(index, "windows", None)
        assert samples.totals(range(len(samples))) == right
        assert packed(tokens, 8).tokens == samples.tokens, "the cache has it"
    with (path := samples.tokens.index.file.path).open("r+b") as file:
        file.seek(-12, 2)
        file.write(b"\1")
    with pytest.raises(JobError, match=path.name):
        samples.totals(range(len(samples)))
    assert packed(tokens, 8).totals(range(len(samples))) == right, "the next start builds it again"


@pytest.mark.parametrize(
    ("lengths", "fraction", "cut"),
    [([5, 5, 5, 5], 0.3, 10), ([5, 5, 5, 5], 0.25, 15), ([5, 5, 9], 0.001, 10), ([5, 95], 0.1, 90), ([9], 0.5, 0)],
)
def test_validation_begins_with_a_document_unless_that_is_long(tmp_path, lengths, fraction, cut):
    head, tail = split_between_documents(numbered(tmp_path, lengths)[0], fraction, Rules(8, True, False, 0))
    assert (head.count, tail.count) == (cut, sum(lengths) - cut)


def test_rows_of_text_are_the_documents_whatever_newlines_they_hold(tmp_path):
    texts = [word(random := np.random.default_rng(seed), 4) + "\n" + word(random, 4) for seed in range(60)]
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, ""]])
    setup = configure(tmp_path / "run", f"data.path={path}", DOCUMENTS, "validation={every: 1, fraction: 0.2}")
    found = []
    for tokens in (setup.tokens, setup.validation):
        samples = Samples(tokens, 10, True, 3)
        found.append([bytes([inputs[0], *targets]) for inputs, targets in pieces_of(samples.read(range(len(samples))))])
    ended = [text.encode() + b"\n" for text in texts]
    assert sorted(found[0]) == sorted(ended[: len(found[0])]) and sorted(found[1]) == sorted(ended[len(found[0]) :])
    assert 10 <= len(found[1]) <= 14


def test_token_files_end_their_documents_at_the_end_of_text_token(tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    np.save(tmp_path / "ids.npy", [1, 2, END, 3, 10, 4, END, 5, 6])
    np.save(tmp_path / "endless.npy", [1, 2, 3] * 9)
    np.save(tmp_path / "small.npy", [1, 2, 10] * 9)
    named = f"data.tokenizer={tmp_path / 'tokenizer'}"

    def prepared(file, *more):
        return configure(tmp_path / "run", DOCUMENTS, f"data.path={tmp_path / file}", "model.vocab_size=300", *more)

    batch = Samples(prepared("ids.npy", named).tokens, 10, False, 0).read(range(1))
    assert batch.documents.tolist() == [[0, 0, 0, 1, 1, 1, 1, 2, 2, -1]]
    assert batch.counted.astype(int).tolist() == [[1, 1, 0, 1, 1, 1, 0, 1, 0, 0]]
    assert prepared("small.npy", "data.tokenizer=bytes").tokens.index.pieces == 9
    for unknown in (["small.npy"], ["ids.npy", "data.tokenizer=bytes"]):
        with pytest.raises(InputError, match=r"data\.packing.*\.npy is unknown; set data\.tokenizer"):
            prepared(*unknown)
    with pytest.raises(InputError, match=rf"data\.packing.*endless\.npy never have the end-of-text token, {END}"):
        prepared("endless.npy", named)


@pytest.mark.parametrize("packing_", ["stream", "documents"])
def test_a_mixture_of_text_and_completions_masks_and_counts_each_source(tmp_path, packing_):
    """Text is `t`, prompts are `p` and completions `c`."""
    write_rows(tmp_path / "a.jsonl", [{"text": "t" * (3 + n % 5)} for n in range(40)])
    write_rows(
        tmp_path / "b.jsonl", [{"prompt": "p" * (1 + n % 3), "completion": "c" * (1 + n % 4)} for n in range(40)]
    )
    sources = [
        {"path": str(tmp_path / f"{name}.jsonl"), "weight": weight} for name, weight in zip("ab", (1, 2), strict=True)
    ]
    options = [
        f"data.sources={json.dumps(sources)}",
        f"data.packing={packing_}",
        "validation={every: 1, fraction: 0.2}",
    ]
    setup = configure(tmp_path / "run", *options)
    for tokens in (setup.tokens, setup.validation):
        samples = samples_of(tokens, 10, True, 0)
        ids, counted, documents = samples.read(range(5, 95))
        assert (documents is None) == (packing_ == "stream")
        real = ids[:, :-1] > 0
        predicted = real if documents is None else real & (ids[:, :-1] != ord("\n"))
        assert np.array_equal(counted, predicted & (ids[:, 1:] != ord("p")))
        is_text = (ids == ord("t")).any(1)
        assert is_text.sum() == 30
        assert samples.totals(range(5, 95)) == [(counted[rows].sum(), real[rows].sum()) for rows in (is_text, ~is_text)]


def test_hosts_and_resumes_can_tell_another_packing_or_mask(tmp_path):
    def inputs(prompt, completion, *more):
        path = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}] * 9)
        return dict(configure(tmp_path / "run", f"data.path={path}", *more).inputs())

    def differing(one, other):
        return [key.split()[0] for key in one if one[key] != other[key]]

    assert differing(inputs("ab", "c"), inputs("ab", "c")) == []
    assert differing(inputs("ab", "c"), inputs("a", "bc")) == ["data.path"]
    assert differing(inputs("ab", "c"), inputs("ab", "c", DOCUMENTS)) == ["data.packing"]
    tokens, _ = numbered(tmp_path, [4, 4])
    assert len({indexed(tokens, Rules(4, True, False, end), None, "ids").digest for end in (0, 1)}) == 2
