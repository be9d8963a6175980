"""Files in, token ids and batches out."""

import codecs
import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from moe.data import Samples, TokenFile, cache, ids, prepare, prepare_tokens, text, tokenizer
from moe.data.samples import permute
from nonuniform.errors import InputError

TEXT = "Größe, naïve café.\n\n日本語のテキスト 🙂\n  indented\ttab\n"
RECORDS = ["first größe", "second\nline \u2028 🙂", "third"]
JSONL = "".join(json.dumps({"id": 1, "text": record}, ensure_ascii=False) + "\n" for record in RECORDS)
PROSE = "".join(f"Line {n} says: the quick brown fox,  {n * n} times.\n" + "\n" * (n % 3) for n in range(300))


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch) -> Path:
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "nonuniform"


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch) -> None:
    """Small files are known by their content, large ones by their timestamps."""
    if request.param == "large":
        monkeypatch.setattr(cache, "SMALL_BYTES", 0)
        monkeypatch.setattr(cache, "CLOCK_TICK_SECONDS", 0.05)


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save(path: Path, array: np.ndarray) -> Path:
    np.save(path, array)
    return path


def write_megatron(prefix: Path, sequences: list[list[int]], dtype: str = "<u2", code: int = 8) -> Path:
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    starts = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    boundaries = np.arange(len(sequences) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    write(Path(f"{prefix}.idx"), header + lengths.tobytes() + starts.tobytes() + boundaries.tobytes())
    write(Path(f"{prefix}.bin"), b"".join(np.array(sequence, dtype).tobytes() for sequence in sequences))
    return prefix


def train_tokenizer(folder: Path, style: str = "gpt", special: tuple[str, ...] = ("<|endoftext|>",)) -> Tokenizer:
    built = Tokenizer(models.BPE())
    if style == "gpt":
        built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # as Mixtral's, which marks the start of every text
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=list(special),
        initial_alphabet=[*pre_tokenizers.ByteLevel.alphabet(), "\n"],
        show_progress=False,
    )
    built.train_from_iterator(PROSE.split(), trainer)
    folder.mkdir(exist_ok=True)
    built.save(str(folder / "tokenizer.json"))
    return built


def counting(tmp_path: Path, count: int) -> TokenFile:
    return prepare_tokens(save(tmp_path / "ids.npy", np.arange(count, dtype=np.uint16)))


# Text


def test_the_embedded_text_is_english_and_needs_no_torch():
    script = (
        "import sys; from moe.data import prepare_tokens; tokens = prepare_tokens(None);"
        "print(tokens.count > 400_000, b'the statement' in tokens.open().tobytes(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=Path(__file__).parents[2])
    assert output.split() == ["True", "True", "False"]


def test_a_text_file_gives_exactly_its_bytes(tmp_path):
    content = (TEXT * 20_000).encode()
    tokens = prepare_tokens(str(write(tmp_path / "données 日本.txt", content)))
    assert tokens.open().tobytes() == content
    assert (tokens.count, tokens.max_id, tokens.vocab_size) == (len(content), max(content), 256)
    assert not tokens.open().flags.writeable
    assert pickle.loads(pickle.dumps(tokens)) == tokens


SAVED_AS = {
    "plain": str.encode,
    "utf-8 mark": lambda content: content.encode("utf-8-sig"),
    "utf-16-le": lambda content: codecs.BOM_UTF16_LE + content.encode("utf-16-le"),
    "utf-16-be": lambda content: codecs.BOM_UTF16_BE + content.encode("utf-16-be"),
    "utf-32-le": lambda content: codecs.BOM_UTF32_LE + content.encode("utf-32-le"),
    "utf-32-be": lambda content: codecs.BOM_UTF32_BE + content.encode("utf-32-be"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "gzip": lambda content: gzip.compress(content.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, monkeypatch, form):
    monkeypatch.setattr(text, "BLOCK_CHARS", 3)
    suffix = ".gz" if form == "gzip" else ""
    plain = prepare_tokens(write(tmp_path / f"a.txt{suffix}", SAVED_AS[form](TEXT)))
    lines = prepare_tokens(write(tmp_path / f"a.jsonl{suffix}", SAVED_AS[form](JSONL)))
    assert plain.open().tobytes().decode() == TEXT
    assert lines.open().tobytes().decode() == "\n".join(RECORDS)


def test_blank_lines_empty_documents_and_other_fields_are_ignored(tmp_path):
    wide = json.dumps({"body": "{[" * 200, "spans": [[0, 1]] * 200})
    content = f'\n{{"body": "a", "n": {"9" * 5000}}}\n \t\n{{"body": ""}}\n\ufeff{wide}'
    tokens = prepare_tokens(write(tmp_path / "a.JSONL", content), text_key="body")
    assert tokens.open().tobytes().decode() == "a\n" + "{[" * 200


def test_a_folder_is_read_in_name_order_without_hidden_files_or_the_cache(tmp_path):
    files = {"c.txt": "4", "a/z.jsonl": '{"text": "2"}', "a/b/x": "1", "b.md": "3", "b.txt": ""}
    for name, content in {**files, ".DS_Coordinator": "\0", ".git/HEAD": "no"}.items():
        write(tmp_path / name, content)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for _ in range(2):
        assert prepare_tokens(tmp_path, cache=tmp_path / "cache").open().tobytes() == b"1\n2\n3\n4"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", codecs.BOM_UTF8, "holds no text"),
        ("a.jsonl", '\n\n{"text": ""}\n', "holds no text"),
        ("a.txt", b"fine\n" * 20_000 + "café".encode("latin-1"), "line 20001.*UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1.*UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2.*UTF-8"),
        ("a.parquet", b"PAR1\x15\0\x15", "cannot be read as Parquet"),
        ("a.txt.gz", gzip.compress(PROSE.encode(), mtime=0)[:-20], "damaged"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}', "line 2.*UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3.*not valid JSON"),
        ("a.json", '[\n{"text": "a"}\n]', "line 1.*one object on each line"),
        ("a.jsonl", '"a"', "line 1.*not a JSON object"),
        ("a.jsonl", '{"content": "a"}', "line 1.*'content'.*data.text_key"),
        ("a.jsonl", '{"text": null}', "line 1.*no string"),
        ("a.jsonl", r'{"text": "\ud83d"}', "line 1.*surrogate"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "line 1.*100 levels"),
        ("a.jsonl", "[" * 50_000, "line 1.*100 levels"),
        ("a.jsonl", json.dumps({"text": "a" * 60_000}), "line 1.*longer than 60,000"),
        ("a.npy", "", "no tokens"),
        ("a.npy", pickle.dumps([1, 2]), "pickled"),
        ("a.bin", b"\1\0", r"a\.idx is missing"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_files_are_refused_by_name(tmp_path, monkeypatch, cache_folder, name, content, message):
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 60_000)
    with pytest.raises(InputError, match=message) as caught:
        prepare_tokens(write(tmp_path / name, content), key="validation.path")
    assert str(caught.value).startswith(f"validation.path: {tmp_path}")
    assert not list(cache_folder.glob("*.partial"))


def test_bad_paths_are_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.txt").symlink_to("gone")
    write(tmp_path / "shards/a.npy", "")
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "absent.txt", "does not exist"),
        (tmp_path / "empty", "holds no text"),
        (tmp_path / "links", "broken link"),
        (tmp_path / "shards", "a.npy holds no tokens"),
        (tmp_path / "pipe", "pipe"),
        (tmp_path / ("x" * 300), "too long|does not exist"),
        ("", "empty"),
    ]:
        with pytest.raises(InputError, match=rf"^data\.path: .*({message})"):
            prepare_tokens(path)


# Hugging Face tokenizers


@pytest.mark.parametrize("style", ["gpt", "mixtral"])
def test_streaming_gives_the_ids_of_the_whole_text(tmp_path, monkeypatch, style):
    built = train_tokenizer(tmp_path / "tokenizer", style)
    monkeypatch.setattr(tokenizer, "PIECE_CHARS", 97)
    monkeypatch.setattr(tokenizer, "BATCH_CHARS", 1000)
    tokens = prepare_tokens(write(tmp_path / "a.txt", PROSE), str(tmp_path / "tokenizer"))
    assert tokens.open().tolist() == built.encode(PROSE).ids
    assert tokens.vocab_size == built.get_vocab_size()


def test_text_without_spaces_is_not_lost_between_pieces(tmp_path, monkeypatch):
    built = train_tokenizer(tmp_path / "tokenizer")
    built.decoder = decoders.ByteLevel()
    monkeypatch.setattr(tokenizer, "PIECE_CHARS", 50)
    content = "quickbrown" * 100 + "日本語。" * 100 + " " * 200
    tokens = prepare_tokens(write(tmp_path / "a.txt", content), str(tmp_path / "tokenizer"))
    assert built.decode(tokens.open().tolist()) == content


@pytest.mark.parametrize(
    ("special", "config", "separator"),
    [
        (("<s>", "<|endoftext|>"), None, "<|endoftext|>"),
        (("<|endoftext|>", "<end>"), {"eos_token": "<end>"}, "<end>"),
        (("<|endoftext|>", "<end>"), {"eos_token": {"content": "<end>"}}, "<end>"),
        (("<s>",), {"eos_token": None}, "\n"),
    ],
)
def test_the_end_of_text_token_separates_documents(tmp_path, special, config, separator):
    built = train_tokenizer(tmp_path, special=special)
    expected = built.encode(separator.join(RECORDS)).ids
    # Settings for batches of sentences must not touch a corpus.
    built.enable_truncation(2)
    built.enable_padding(length=40)
    built.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    built.save(str(tmp_path / "tokenizer.json"))
    if config:
        write(tmp_path / "tokenizer_config.json", json.dumps(config))
    tokens = prepare_tokens(write(tmp_path / "a.jsonl", JSONL), str(tmp_path / "tokenizer.json"))
    assert tokens.open().tolist() == expected


def test_a_hub_name_downloads_only_the_tokenizer(tmp_path, monkeypatch):
    built = train_tokenizer(tmp_path)

    def download(name, allow_patterns):
        assert not any("*" in pattern for pattern in allow_patterns)
        if name != "someone/model":
            raise OSError("404")
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    file = write(tmp_path / "a.txt", TEXT)
    assert prepare_tokens(file, "someone/model").open().tolist() == built.encode(TEXT).ids
    with pytest.raises(InputError, match=r"^data\.tokenizer: 'byte'.*404.*`bytes`"):
        prepare_tokens(file, "byte")


def test_bad_tokenizers_are_refused(tmp_path):
    broken = write(tmp_path / "broken/tokenizer.json", "{}")
    for name, message in [(tmp_path, "no tokenizer.json"), (broken, "cannot load"), (tmp_path / "x", "exist")]:
        with pytest.raises(InputError, match=rf"^data\.tokenizer: .*{message}"):
            prepare_tokens(None, str(name))


# Ready-made ids


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i4", ">i8", "<u8"])
@pytest.mark.parametrize("shape", [(24,), (4, 6)])
def test_npy_is_mapped_in_place(tmp_path, monkeypatch, dtype, shape):
    monkeypatch.setattr(ids, "BLOCK_IDS", 5)
    file = save(tmp_path / "a.npy", np.arange(65, 89).astype(dtype).reshape(shape))
    tokens = prepare_tokens(file)
    assert (tokens.path, tokens.count, tokens.max_id, tokens.vocab_size) == (file, 24, 88, None)
    assert Samples(tokens, 23, False, 0).batch(range(1)).tolist() == [list(range(65, 89))]
    assert tokens.digest == prepare_tokens(write(tmp_path / "a.txt", bytes(range(65, 89)))).digest


def test_npy_saved_by_columns_is_still_read_by_rows(tmp_path):
    file = save(tmp_path / "a.npy", np.asfortranarray(np.arange(24).reshape(4, 6)))
    assert prepare_tokens(file).open().tolist() == list(range(24))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([1, 2, -100]), "-100 at position 2"),
        (np.array([1, 2**40]), "1099511627776 at position 1"),
        (np.array([1.0, 2.0]), "float64"),
        (np.array([True]), "bool"),
        (np.array([[1], [2, 3]], object), "pickled"),
        (np.zeros(0, int), "no tokens"),
        (np.zeros((2, 2, 2), int), "shape"),
        (np.array(3), "shape"),
    ],
)
def test_bad_ids_are_refused(tmp_path, array, message):
    with pytest.raises(InputError, match=rf"^data\.path: .*a\.npy .*{message}"):
        prepare_tokens(save(tmp_path / "a.npy", array))


def test_a_truncated_npy_is_refused(tmp_path):
    file = save(tmp_path / "a.npy", np.arange(100))
    with pytest.raises(InputError, match="cut short"):
        prepare_tokens(write(file, file.read_bytes()[:-8]))


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
def test_megatron_by_either_file_or_the_prefix(tmp_path, suffix, dtype, code):
    prefix = write_megatron(tmp_path / "web.v1_text", [[5, 60_000, 0], [], [7, 0]], dtype, code)
    tokens = prepare_tokens(f"{prefix}{suffix}")
    assert tokens.open().tolist() == [5, 60_000, 0, 7, 0]
    assert (tokens.path.name, tokens.max_id) == ("web.v1_text.bin", 60_000)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "has 8 bytes, but a.idx describes 10"),
        (".idx", lambda data: data[:-1], "cut short"),
        (".idx", lambda data: data[:20], "not a Megatron index"),
        (".idx", lambda data: b"TNTIDX" + data[6:], "not a Megatron index"),
        (".idx", lambda data: data[:9] + b"\2" + data[10:], "unknown version"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "float32"),
        (".idx", lambda data: data[:18] + bytes(16), "no tokens"),
    ],
)
def test_a_damaged_megatron_pair_is_refused(tmp_path, suffix, damage, message):
    file = write_megatron(tmp_path / "a", [[1, 2, 3], [4, 5]]).with_suffix(suffix)
    with pytest.raises(InputError, match=message):
        prepare_tokens(write(file, damage(file.read_bytes())))


# The cache


def test_a_second_start_does_not_scan_again(tmp_path, monkeypatch, either_size):
    files = [write(tmp_path / "a.txt", TEXT), save(tmp_path / "a.npy", np.arange(9))]
    first = [prepare_tokens(file) for file in files]
    monkeypatch.delattr(prepare.Tally, "add")
    assert [prepare_tokens(file) for file in files] == first


def test_a_change_of_the_same_size_and_date_is_noticed(tmp_path, either_size):
    digests = set()
    for last in (97, 98):
        for file in (write(tmp_path / "a.txt", bytes([96, last])), save(tmp_path / "a.npy", np.array([96, last]))):
            os.utime(file, (1, 1))
            tokens = prepare_tokens(file)
            assert (tokens.open().tolist(), tokens.max_id) == ([96, last], last)
            digests.add(tokens.digest)
    assert len(digests) == 2


def test_other_settings_do_not_get_the_cached_ids(tmp_path):
    file = write(tmp_path / "a.jsonl", '{"text": "the quick", "title": "fox"}')
    assert prepare_tokens(file).open().tobytes() == b"the quick"
    assert prepare_tokens(file, text_key="title").open().tobytes() == b"fox"
    for style in ("gpt", "mixtral"):
        built = train_tokenizer(tmp_path, style)
        assert prepare_tokens(file, str(tmp_path)).open().tolist() == built.encode("the quick").ids


@pytest.mark.parametrize("pattern", ["*.json", "*.uint8"])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache_folder, pattern):
    file = write(tmp_path / "a.txt", TEXT)
    prepare_tokens(file)
    (cached,) = cache_folder.glob(pattern)
    cached.write_bytes(b"{")
    assert prepare_tokens(file).open().tobytes().decode() == TEXT


def test_many_hosts_fill_one_cache_at_once(tmp_path, cache_folder):
    file = write(tmp_path / "a.txt", PROSE * 50)
    with ThreadPoolExecutor(6) as hosts:
        seen = set(hosts.map(lambda _: prepare_tokens(file).open().tobytes(), range(6)))
    assert seen == {file.read_bytes()}
    assert sorted(path.suffix for path in cache_folder.iterdir()) == [".json", ".uint8"]


def test_text_that_changes_while_it_is_read_is_not_remembered(tmp_path, monkeypatch, cache_folder):
    file = write(tmp_path / "a.txt", "before")
    monkeypatch.setattr(text, "_check_decoded", lambda *_: write(file, "after"))
    with pytest.raises(InputError, match="changed while"):
        prepare_tokens(file)
    assert not list(cache_folder.glob("*.json"))


def test_only_text_needs_a_writable_cache(tmp_path):
    blocked = write(tmp_path / "file", "") / "cache"
    assert prepare_tokens(save(tmp_path / "a.npy", np.arange(9)), cache=blocked).count == 9
    with pytest.raises(InputError, match=r"^data\.cache: cannot write"):
        prepare_tokens(None, cache=blocked)


# Samples


def test_a_split_shares_no_token(tmp_path):
    tokens = counting(tmp_path, 100)
    head, tail = tokens.split(0.1)
    assert (head.open().tolist(), tail.open().tolist()) == (list(range(90)), list(range(90, 100)))
    assert len({tokens.digest, head.digest, tail.digest, tokens.split(0.2)[0].digest}) == 4
    whole, nothing = tokens.split(0)
    assert (whole, nothing.open().size, len(Samples(nothing, 4, True, 0))) == (tokens, 0, 0)


def test_samples_in_order_overlap_by_one_token_and_wrap(tmp_path):
    samples = Samples(counting(tmp_path, 12), 3, False, 0)
    assert len(samples) == 3
    batch = samples.batch(range(1, 4))
    assert batch.tolist() == [[3, 4, 5, 6], [6, 7, 8, 9], [0, 1, 2, 3]]
    assert batch.dtype == np.int64 and batch.flags.writeable and batch.flags.c_contiguous
    assert samples.batch(range(5, 5)).shape == (0, 4)
    assert samples.ids(range(5, 5)).shape == (0,)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_holds_every_sample_once_however_it_is_sliced(tmp_path, size):
    samples = Samples(counting(tmp_path, 2 * size + 1), 2, True, 7)
    order = samples.ids(range(3 * size))
    assert (np.sort(order.reshape(3, size)) == np.arange(size)).all()
    slices = [range(start, min(start + 7, 3 * size)) for start in range(0, 3 * size, 7)]
    assert (np.concatenate([samples.batch(part) for part in slices])[:, 0] == 2 * order).all()


def test_epochs_and_seeds_give_unrelated_orders(tmp_path):
    tokens = counting(tmp_path, 5001)
    orders = [Samples(tokens, 1, True, seed).ids(range(10_000)).reshape(2, -1) for seed in (0, 1)]
    rows = np.vstack([*orders, np.roll(orders[0][0], 1), np.arange(5000)])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.05


def test_the_order_never_changes(tmp_path):
    """Checkpoints hold only a position, so another order would repeat and skip samples on resume."""
    assert Samples(counting(tmp_path, 14_569), 1, True, 0).ids(range(5)).tolist() == [9068, 6929, 4934, 13582, 8762]


def test_shuffling_a_trillion_samples_needs_no_table():
    order = permute(np.arange(1000), 10**12, "0/0")
    assert len(set(order)) == 1000 and 0 <= order.min() < 10**11 and 9 * 10**11 < order.max() < 10**12


def test_samples_pickle_without_their_tokens(tmp_path):
    samples = Samples(counting(tmp_path, 50_000), 8, True, 1)
    batch = samples.batch(range(4))
    assert len(pickle.dumps(samples)) < 2000
    assert (pickle.loads(pickle.dumps(samples)).batch(range(4)) == batch).all()
