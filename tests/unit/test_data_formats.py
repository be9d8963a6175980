"""Data as people have it: shards, lists and globs, compressed or in Parquet, and ids with any header or none."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import re
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import configure
from test_data import JSONL, PROSE, RECORDS, TEXT, cache_folder, save, write, write_megatron  # noqa: F401
from test_token_reader import either_size, large  # noqa: F401

from moe.data import Samples, parquet, prepare, prepare_tokens, progress
from moe.data.checksums import CHECKED_IDS
from moe.data.reader import TokenReader
from moe.training.setup import Setup
from nonuniform.errors import InputError, JobError

JOINED = "\n".join(RECORDS).encode()
IDS = np.random.default_rng(0).integers(50_257, size=3000)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet_bytes(columns, **options):
    pq.write_table(pa.table(columns), out := io.BytesIO(), **options)
    return out.getvalue()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype(dtype).tobytes()


def read(path, **options):
    tokens = prepare_tokens(path, **options)
    ids = TokenReader(tokens).read(0, tokens.count).tolist()
    assert ids == tokens.open().tolist()
    return ids


# Documents


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train.jsonl.00", bytes),
        ("train.jsonl.aa", bytes),
        ("train.json-00000-of-00008", bytes),
        ("train.ndjson_3", bytes),
        ("train.jsonl.00.gz", gzip.compress),
        ("c4.00001-of-01024.json.gz", gzip.compress),
        ("train.jsonl.zst", zstd),
        ("TRAIN.JSON.ZSTD", zstd),
        ("frames.jsonl.zst", lambda data: zstd(data[:30]) + zstd(data[30:])),
        ("train.jsonl.bz2", bz2.compress),
        ("train.jsonl.xz", lzma.compress),
    ],
)
def test_json_lines_under_the_names_of_shards_and_compressed(tmp_path, name, pack):
    assert bytes(read(write(tmp_path / name, pack(JSONL.encode())))) == JOINED


@pytest.mark.parametrize("name", ["a.txt.zst", "notes.json.md", "using.parquet.txt"])
def test_text_stays_text(tmp_path, name):
    content = ('{"name": "config"}\n' + TEXT).encode()
    assert bytes(read(write(tmp_path / name, zstd(content)))) == content


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gzip"])
def test_parquet_rows_are_documents(tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    columns = {"id": range(4), "body": pa.array(["", *RECORDS], kind)}
    file = write(tmp_path / name, parquet_bytes(columns, row_group_size=3, compression="zstd"))
    assert bytes(read(file, text_key="body")) == JOINED


def test_lists_keep_their_order_and_globs_are_sorted(tmp_path):
    write(tmp_path / "b/deep/2.parquet", parquet_bytes({"text": ["2"]}))
    write(tmp_path / "b/1.jsonl.zst", zstd(b'{"text": "1"}'))
    write(tmp_path / "b/empty.parquet", parquet_bytes({"text": pa.array([], pa.string())}))
    write(tmp_path / "b/.hidden", "no")
    literal = write(tmp_path / "a[1].txt", "3")
    assert bytes(read([tmp_path / "b", literal])) == b"1\n2\n3"
    assert bytes(read(f"{tmp_path}/b/**/*.parquet")) == b"2"
    for _ in range(2):
        assert bytes(read(f"{tmp_path}/**", cache=tmp_path / "cache")) == b"3\n1\n2"
    with pytest.raises(InputError, match=r"\*\.json matches no file"):
        prepare_tokens([literal, f"{tmp_path}/*.json"])
    with pytest.raises(InputError, match="list is empty"):
        prepare_tokens([])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", JSONL, "holds JSON Lines"),
        ("part-00", '{"content": "a"}\n{"content": "b"}', "holds JSON Lines"),
        ("part-00.zst", zstd(json.dumps({"text": "a" * 100_000}).encode()), "holds JSON Lines"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.txt", parquet_bytes({"text": RECORDS}), r"binary.*\.parquet"),
        ("a.jsonl.01", JSONL[9:], "line 1.*not valid JSON"),
        ("a.jsonl.zst", JSONL, "not compressed as its name says"),
        ("a.jsonl.gz", zstd(JSONL.encode()), "not compressed as its name says"),
        ("a.txt.zst", zstd(PROSE.encode())[:-9], "damaged"),
        ("a.txt.xz", lzma.compress(PROSE.encode())[:-30], "damaged"),
        ("a.txt.bz2", bz2.compress(PROSE.encode())[:-30], "damaged"),
        ("a.parquet", JSONL, "cannot be read as Parquet"),
        ("a.parquet", parquet_bytes({"text": RECORDS})[:-9], "cannot be read as Parquet"),
        ("a.parquet", parquet_bytes({"prompt": ["a"], "answer": ["b"]}), "no key 'text'.*'prompt'"),
        ("a.parquet", parquet_bytes({"text": ["a", None]}), "row 2, has no string"),
        ("a.dat", IDS.astype("<u2").tobytes(), r"binary.*data\.dtype"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=rf"^data\.path: .*{re.escape(name)}.*{message}"):
        prepare_tokens(write(tmp_path / name, content))


def test_a_run_of_the_release_goes_on_reading_its_files_as_it_did(tmp_path, monkeypatch):
    write(tmp_path / "data/a.jsonl.00", JSONL)
    write(tmp_path / "data/b.txt", JSONL)
    write(tmp_path / "data/c.jsonl.gz", JSONL)
    options = tmp_path / "run", f"data.path={tmp_path / 'data'}"
    tokens = prepare_tokens(tmp_path / "data", check_names=False)
    assert tokens.open().tobytes() == f"{JSONL}\n{JSONL}\n".encode() + JOINED
    with pytest.raises(InputError, match="holds JSON Lines"):
        configure(*options)
    released = configure(tmp_path / "run").model_copy(update={"tokens": tokens})
    saved = Setup.model_validate_json(released.model_dump_json(exclude={"rules"}))
    monkeypatch.setattr("moe.training.prepare.newest_checkpoint", lambda _: (None, None))
    monkeypatch.setattr(Setup, "saved_in", lambda *_: saved)
    resumed = configure(*options)
    assert resumed.tokens.digest == tokens.digest and resumed.rules == 1


@pytest.mark.parametrize("suffix", [".txt", ".jsonl.zst", ".parquet", ".npy"])
def test_a_long_first_pass_shows_its_progress(tmp_path, monkeypatch, capsys, suffix):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    np.save(array := io.BytesIO(), IDS)
    content = {
        ".txt": PROSE,
        ".jsonl.zst": zstd(json.dumps({"text": PROSE * 9}).encode()),
        ".parquet": parquet_bytes({"text": [PROSE]}),
        ".npy": array.getvalue(),
    }[suffix]
    files = [write(tmp_path / f"{name}{suffix}", content) for name in "ab"]
    prepare_tokens(files)
    assert re.findall(r"(\d+)% of", capsys.readouterr().err) == ["50", "100"]
    prepare_tokens(files)
    assert capsys.readouterr().err == ""


# Ids


@pytest.mark.parametrize(("name", "dtype"), [("a.npy", "uint32"), ("train.bin", "uint16"), ("tokens.dat", "uint16")])
def test_ids_without_a_header_need_their_type(tmp_path, name, dtype):
    file = write(tmp_path / name, IDS.astype(dtype).tobytes())
    with pytest.raises(InputError, match=r"data\.dtype") as caught:
        prepare_tokens(file)
    assert "pickle" not in str(caught.value)
    assert read(file, dtype=dtype) == IDS.tolist()


def test_another_type_does_not_get_the_cached_summary(tmp_path):
    file = write(tmp_path / "a.bin", b"\1\0\2\0")
    assert [read(file, dtype=dtype) for dtype in ("uint16", "uint32")] == [[1, 2], [0x20001]]


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (IDS.astype("<u4").tobytes(), "uint16", r"wider than uint16.*data\.dtype"),
        (IDS.astype("<i8").tobytes(), "uint32", r"wider than uint32.*data\.dtype"),
        (IDS.astype("<u2").tobytes(), "uint32", r"correct data\.dtype"),
        (b"\1\0\2", "uint16", "ends in the middle"),
        (JSONL.encode() * 2, "uint16", "it is text"),
        (zstd(IDS.tobytes()), "uint16", "compressed"),
        (pickle.dumps(IDS), "uint16", "pickled"),
        (b"PK\3\4\0\0", "uint16", "zip"),
        (llmc(IDS)[:-2], "uint16", "llm.c header describes 7,024"),
        (llmc(IDS, magic=20240522), "uint16", "no file of tokens"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_type_does_not_make_anything_into_ids(tmp_path, content, dtype, message):
    with pytest.raises(InputError, match=rf"^data\.path: .*a\.bin .*{message}"):
        prepare_tokens(write(tmp_path / "a.bin", content), dtype=dtype)


def test_a_type_that_no_file_has_is_refused(tmp_path):
    for path in (write(tmp_path / "a.txt", PROSE), save(tmp_path / "a.npy", IDS % 256)):
        with pytest.raises(InputError, match=r"^data\.dtype is uint16, but"):
            configure(tmp_path / "run", f"data.path={path}", "data.dtype=uint16")


def test_shards_of_every_format_are_read_end_to_end_in_place(tmp_path, cache_folder):  # noqa: F811
    parts = np.split(IDS, [7, 8, 1000, 1500, 2000])
    write(tmp_path / "s/README.md", "about")
    save(tmp_path / "s/0.npy", parts[0])
    save(tmp_path / "s/1.npy", parts[1].astype(">u2"))
    write_megatron(tmp_path / "s/2", [parts[2].tolist()])
    write(tmp_path / "s/3.bin", llmc(parts[3]))
    write(tmp_path / "s/4.bin", llmc(parts[4], 20240801, 7, "<u4"))
    write(tmp_path / "s/5.npy", parts[5].astype("<u4").tobytes())
    tokens = prepare_tokens(tmp_path / "s", dtype="uint32")
    assert read(f"{tmp_path}/s/*", dtype="uint32") == IDS.tolist()
    assert {path.suffix for path in cache_folder.iterdir()} == {".json"}
    assert tokens.digest == prepare_tokens(save(tmp_path / "all.npy", IDS)).digest
    _, tail = tokens.split(0.6)
    assert tail.open().tolist() == IDS[1200:].tolist()
    assert Samples(tail, 600, False, 0).batch(range(1, 2)).tolist() == [IDS[1800:2401].tolist()]


def test_shards_are_refused_beside_other_files_or_past_the_limit(tmp_path, monkeypatch):
    files = [save(tmp_path / f"{name}.npy", IDS) for name in "ab"]
    write(tmp_path / "meta.json", "{}")
    with pytest.raises(InputError, match=r"meta\.json does not.*/\*\.npy"):
        prepare_tokens(tmp_path)
    monkeypatch.setattr(prepare, "MAX_SHARDS", 1)
    with pytest.raises(InputError, match="the limit is 1"):
        prepare_tokens(files)


def test_there_may_be_more_shards_than_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for index, part in enumerate(np.split(IDS, 100)):
        save(tmp_path / f"{index:03}.npy", part)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        assert read(tmp_path) == IDS.tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("how", ["rewritten", "replaced", "cut", "removed"])
def test_a_shard_that_changes_reaches_no_reader(tmp_path, either_size, how):  # noqa: F811
    ids = np.random.default_rng(0).integers(999, size=(3, 2 * CHECKED_IDS + 5))
    files = [save(tmp_path / f"{index}.npy", row) for index, row in enumerate(ids)]
    os.utime(files[1], (1, 1))
    tokens = prepare_tokens(tmp_path)
    member = TokenReader(tokens)
    assert member.disturbed() is None
    if how in ("replaced", "removed"):
        files[1].unlink()
    if how == "cut":
        os.truncate(files[1], 1000)
    elif how != "removed":
        save(files[1], ids[1, ::-1])
    assert member.disturbed() == files[1] and np.array_equal(member.read(0, 9), ids[0, :9])
    for attempt in (lambda: member.read(ids.shape[1] - 1, 9), lambda: TokenReader(tokens)):
        with pytest.raises(JobError, match=f"the token file {re.escape(str(files[1]))}( has|:)"):
            attempt()
