"""A reader gives the tokens of the job's launch, or names the file."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest

from moe.data import checksums, prepare_tokens, reader
from moe.data.checksums import CHECKED_IDS, Digest
from moe.data.reader import TokenReader
from nonuniform.errors import JobError

IDS = np.random.default_rng(0).integers(50_000, size=100 * CHECKED_IDS + 77).astype("<u2")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(checksums, "MOST_IDS_SCANNED", 0)
    monkeypatch.setattr(reader, "PROBES", 4)


@pytest.fixture(params=["small", "large"])
def either_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


def prepared(folder):
    np.save(folder / "ids.npy", IDS)
    os.utime(folder / "ids.npy", (1, 1))
    return prepare_tokens(folder / "ids.npy", cache=folder / "cache")


def change(tokens, position):
    with tokens.path.open("r+b") as file:
        file.seek(tokens.offset + 2 * position)
        file.write((IDS[position] + 1).astype("<u2").tobytes())


def names(tokens):
    return pytest.raises(JobError, match=re.escape(str(tokens.path)))


def test_reads_cross_blocks_and_splits(tmp_path, either_size):
    head, tail = prepared(tmp_path).split(0.3)
    for part, ids in ((head, IDS[: head.count]), (tail, IDS[head.count :])):
        opened = TokenReader(part)
        for start, count in [(0, 1), (CHECKED_IDS - 1, 2), (5, 3 * CHECKED_IDS), (len(ids) - 99, 99)]:
            assert np.array_equal(opened.read(start, count), ids[start : start + count])
        assert not opened.disturbed()


def test_checksums_do_not_depend_on_the_pieces():
    whole, pieces = Digest(), Digest()
    whole.add(IDS)
    for piece in np.split(IDS.astype(">i8"), [0, 3, CHECKED_IDS, 5 * CHECKED_IDS + 1]):
        pieces.add(piece)
    assert (whole.sha256(), whole.checksums()) == (pieces.sha256(), pieces.checksums())


@pytest.mark.parametrize("how", ["rewritten", "cut"])
def test_a_change_in_place_reaches_no_reader(tmp_path, either_size, how):
    tokens, position = prepared(tmp_path), 50 * CHECKED_IDS + 9
    member = TokenReader(tokens)
    if how == "cut":
        os.truncate(tokens.path, tokens.offset + 2 * position)
    else:
        change(tokens, position)
    assert member.disturbed() and np.array_equal(member.read(0, 9), IDS[:9])
    with names(tokens):
        member.read(position - 2, 5)
    with names(tokens):
        TokenReader(tokens)


@pytest.mark.parametrize("how", ["replaced", "removed", "pipe"])
def test_a_member_keeps_its_file_and_a_newcomer_refuses_another(tmp_path, either_size, how):
    tokens = prepared(tmp_path)
    member = TokenReader(tokens)
    tokens.path.unlink()
    if how == "replaced":
        np.save(tokens.path, IDS[::-1])
    elif how == "pipe":
        os.mkfifo(tokens.path)
    assert member.disturbed() and np.array_equal(member.read(0, len(IDS)), IDS)
    with names(tokens):
        TokenReader(tokens)


def test_a_copy_of_the_same_tokens_is_accepted(tmp_path, either_size):
    tokens = prepared(tmp_path)
    tokens.path.unlink()
    np.save(tokens.path, IDS)
    assert np.array_equal(TokenReader(tokens).read(7, 9), IDS[7:16])


def test_a_large_file_is_only_sampled_and_the_read_finds_the_rest(tmp_path, large):
    tokens, position = prepared(tmp_path), 50 * CHECKED_IDS
    change(tokens, position)
    os.utime(tokens.path, (1, 1))
    opened = TokenReader(tokens)
    with names(tokens):
        opened.read(position, 1)


def test_lost_checksums_are_made_again_but_only_from_the_right_tokens(tmp_path, large):
    tokens = prepared(tmp_path)
    kept = tokens.whole.checksums.read_bytes()
    tokens.whole.checksums.unlink()
    TokenReader(tokens)
    assert tokens.whole.checksums.read_bytes() == kept
    tokens.whole.checksums.write_bytes(bytes(len(kept)))
    assert prepared(tmp_path).whole.checksums.read_bytes() == kept
    tokens.whole.checksums.unlink()
    change(tokens, 50 * CHECKED_IDS)
    with names(tokens):
        TokenReader(tokens)


def test_changed_tokens_in_the_cache_are_rebuilt(tmp_path, either_size):
    (text := tmp_path / "a.txt").write_text("some words")
    prepare_tokens(text, cache=tmp_path / "cache").path.write_text("more words")
    assert prepare_tokens(text, cache=tmp_path / "cache").path.read_text() == "some words"


def test_the_tokens_of_an_older_checkpoint_are_still_read(tmp_path):
    _, tail = replace(prepared(tmp_path), whole=None).split(0.5)
    assert np.array_equal(TokenReader(tail).read(0, tail.count), IDS[-tail.count :])
