"""Documents to token ids, as bytes or by a Hugging Face tokenizer."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from moe.data.chat import ChatTemplate
from moe.data.rows import Text
from nonuniform.errors import InputError

PIECE_CHARS = 1 << 14
BATCH_CHARS = 1 << 19
LEAD_CHARS = 32
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
)
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "tekken.json")
CONFIGS = ("tokenizer_config.json", "config.json")
TEMPLATES = "additional_chat_templates"
HUB_FILES = sorted({*FILES, *VOCABULARIES, *CONFIGS, f"{TEMPLATES}/tool_use.jinja"})
RAW = "raw:"
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_WRITE_ONE = "Write one with `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` and give that folder."
_FOR_CHAT = "Set data.tokenizer to a folder or Hub name with one, or give 'prompt' and 'completion' as strings."

# The last end of a word: before white space or, in scripts without spaces, before punctuation.
_CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\w(?=\W)", re.DOTALL))


class Tokenizer(Protocol):
    identity: str  # differs between tokenizers that may give different ids
    vocab_size: int
    files: tuple[Path, ...]
    end_token: int | None  # what separates documents, if that is one token
    separator: list[int]
    start: list[int]  # what it puts before a prompt at inference, such as a beginning-of-text token
    chat_identity: str  # differs between tokenizers that may write a prompt or a conversation differently

    def encode(self, documents: Iterable[Text]) -> Iterator[np.ndarray]:
        """Blocks of ids, with a separator between documents. Empty documents are left out."""

    def ids_after(self, pieces: list[tuple[str, str]]) -> Sequence[Sequence[int]]:
        """For each (lead, text), the ids that the text has in a document where it follows the lead."""

    def ids_and_offsets(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """For each text that the chat template wrote, its ids and the characters of each."""

    def chat_template(self, place: str) -> ChatTemplate:
        """Raises an `InputError` about the conversation at `place` if there is none."""


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)


def has_tokenizer(folder: Path) -> bool:
    """Without a vocabulary, `AutoTokenizer` makes up an empty one."""
    return any((folder / name).is_file() for name in VOCABULARIES)


class ByteTokenizer:
    identity = "bytes"
    vocab_size = 256
    files: tuple[Path, ...] = ()
    end_token: int | None = ord("\n")
    chat_identity = ""

    def __init__(self) -> None:
        self.separator = [ord("\n")]
        self.start: list[int] = []

    def ids_after(self, pieces: list[tuple[str, str]]) -> Sequence[Sequence[int]]:
        return [bytearray(text.encode()) for _, text in pieces]

    def ids_and_offsets(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        assert not texts, "bytes have no chat template"
        return []

    def chat_template(self, place: str) -> ChatTemplate:
        raise InputError(
            f"{place} has messages, but data.tokenizer is `bytes`, which has no chat template. {_FOR_CHAT}"
        )

    def encode(self, documents: Iterable[Text]) -> Iterator[np.ndarray]:
        pending = bytearray()
        for separate, _, text in _pieces(documents):
            pending += b"\n" * separate + text.encode()
            if len(pending) >= BATCH_CHARS:
                yield np.frombuffer(pending, np.uint8)
                pending = bytearray()
        yield np.frombuffer(pending, np.uint8)


class HuggingFaceTokenizer:
    """What `AutoTokenizer` makes of a folder. A tokenizer.json that is alone, or named after `raw:`, is as it says."""

    def __init__(self, name: str) -> None:
        source = name.removeprefix(RAW)
        file = _locate(source)
        folder = file.parent
        described = file.name == FILES[0] and any((folder / config).is_file() for config in CONFIGS)
        self._auto = _auto_if_possible(file, source) if described and not name.startswith(RAW) else None
        if self._auto is None:
            self._tokenizer = _read_file(file)
            content = file.read_bytes()
            ends = [_read_config(folder / config).get("eos_token") for config in FILES[1:3]]
        else:
            content = self._auto.backend_tokenizer.to_str().encode()
            self._tokenizer = tokenizers.Tokenizer.from_buffer(content)
            self._tokenizer.encode_special_tokens = self._auto.split_special_tokens
            content += b"split" * self._auto.split_special_tokens
            ends = [self._auto.eos_token]
        # Saved settings meant for batches of sentences would cut, pad or randomise a corpus.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(self._tokenizer.model, tokenizers.models.BPE):
            self._tokenizer.model.dropout = None
        self.separator = self._find_separator(ends)
        self.end_token = self.separator[0] if len(self.separator) == 1 else None
        self.identity = f"{hashlib.sha256(content).hexdigest()} {self.separator}"
        self.start = self._find_start()
        self._chat = None
        self.chat_identity = str(self.start)
        if self._auto is not None and self._auto.chat_template:
            self._chat = ChatTemplate(self._auto)
            self.chat_identity += str([self._auto.chat_template, self._auto.special_tokens_map])
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.files = tuple(each.absolute() for each in (file, *map(folder.joinpath, FILES[1:])) if each.is_file())

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def save(self, folder: Path) -> None:
        """Write a copy, whose tokenizer.json gives the ids that this one does, in place of any that is there."""
        if self.files and self.files[0].parent.resolve() == folder.resolve():
            return
        folder.mkdir(exist_ok=True)
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / TEMPLATES, ignore_errors=True)
        if self._auto is not None:
            self._auto.save_pretrained(folder)
            return
        for index, file in enumerate(self.files):
            shutil.copyfile(file, folder / (file.name if index else FILES[0]))
        if (templates := self.files[0].parent / TEMPLATES).is_dir():
            shutil.copytree(templates, folder / TEMPLATES)

    def chat_template(self, place: str) -> ChatTemplate:
        if self._auto is None:
            raise InputError(
                f"{place} has messages, but data.tokenizer is read as a tokenizer.json alone, which has no chat "
                f"template. That is so for a lone file, after `raw:`, and in a run of release 0.1 and its stages. "
                f"{_FOR_CHAT}"
            )
        if self._chat is None:
            raise InputError(f"{place} has messages, but data.tokenizer has no chat template. {_FOR_CHAT}")
        return self._chat

    def encode(self, documents: Iterable[Text]) -> Iterator[np.ndarray]:
        batch, chars = [], 0
        for piece in _pieces(documents):
            batch.append(piece)
            chars += len(piece[-1]) + LEAD_CHARS
            if chars >= BATCH_CHARS:
                yield self._encode_pieces(batch)
                batch, chars = [], 0
        yield self._encode_pieces(batch)

    def _encode_pieces(self, pieces: list[tuple[bool, str, str]]) -> np.ndarray:
        out: list[int] = []
        for (separate, _, _), ids in zip(pieces, self.ids_after([piece[1:] for piece in pieces]), strict=True):
            out += self.separator * separate + ids
        return np.array(out, np.uint32)

    def ids_after(self, pieces: list[tuple[str, str]]) -> list[list[int]]:
        # Some tokenizers mark the start of a text. Encoding a piece behind its lead, and then
        # dropping the lead's ids, gives the ids that it has within the whole document.
        joined = self._ids([lead + text for lead, text in pieces])
        leads = iter(self._ids([lead for lead, _ in pieces if lead]))
        out = []
        for (lead, text), ids in zip(pieces, joined, strict=True):
            known = next(leads) if lead else []
            out.append(ids[len(known) :] if ids[: len(known)] == known else self._ids([text])[0])
        return out

    def ids_and_offsets(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        return [(each.ids, each.offsets) for each in self._encodings(self._tokenizer.encode_batch, texts)]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._encodings(self._tokenizer.encode_batch_fast, texts)]

    def _encodings(self, encode: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(
                f"data.tokenizer cannot encode this text ({error}). Choose a tokenizer that covers it."
            ) from None

    def _find_start(self) -> list[int]:
        text = tokenizers.Encoding()
        text.pad(1, pad_id=(marker := 2**32 - 1))  # One token that no vocabulary has, since it may cover no given text.
        ids = self._tokenizer.post_process(text).ids
        return ids[: ids.index(marker)]

    def _find_separator(self, named: list[Any]) -> list[int]:
        for token in [*named, *END_TOKENS]:
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and (found := self._tokenizer.token_to_id(token)) is not None:
                return [found]
        return self._ids(["\n"])[0]


def _pieces(documents: Iterable[Text]) -> Iterator[tuple[bool, str, str]]:
    """(whether a separator comes first, the end of the document's previous piece, the text)."""
    started = False
    for document in documents:
        lead = ""
        for text in cut(document):
            yield started and not lead, lead, text
            started, lead = True, text[-LEAD_CHARS:]


def cut(document: Text) -> Iterator[str]:
    """Pieces of at most PIECE_CHARS, ending with a word where they can so that no token is split."""
    rest = ""
    for block in document:
        rest += block
        start = 0
        while len(rest) - start > PIECE_CHARS:
            stop = start + PIECE_CHARS
            ends = (pattern.match(rest, start + PIECE_CHARS // 2, stop) for pattern in _CUTS)
            stop = next((end.end() for end in ends if end), stop)
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if rest:
        yield rest


def auto_tokenizer(folder: Path, name: str) -> Any:
    """`AutoTokenizer.from_pretrained(name)`, whose files are in `folder`. No code of the folder's is run."""
    import transformers  # slow to import, and most runs do not need it

    try:
        config = None
        if not os.path.exists(os.path.expanduser(name)) and (folder / "config.json").is_file():
            # Some models on the Hub are known by their name.
            with contextlib.suppress(ValueError):  # an unknown model_type, which AutoTokenizer also passes over
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
                config.name_or_path = name
        loaded = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the types depend on the tokenizer's class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"data.tokenizer: transformers cannot load {name} ({cause})") from None
    if not isinstance(loaded, transformers.PreTrainedTokenizerFast):
        raise InputError(f"data.tokenizer: {name} is a {type(loaded).__name__}, which `tokenizers` does not run")
    return loaded


def _auto_if_possible(file: Path, name: str) -> Any:
    try:
        return auto_tokenizer(file.parent, name)
    except InputError as error:
        if not file.is_file():
            raise InputError(f"{error}. Give a tokenizer.json, or token ids as the data.") from None
        _warn_once(f"{error}, so the ids are those of its tokenizer.json alone")
        return None


@cache
def _warn_once(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _read_file(file: Path) -> tokenizers.Tokenizer:
    if not file.is_file():
        raise InputError(f"data.tokenizer: {file.parent} has no tokenizer.json. {_WRITE_ONE}")
    try:
        return tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"data.tokenizer: cannot load {file} ({error}). Give a tokenizer.json written by `save_pretrained`."
        ) from None


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"data.tokenizer: cannot read {file} ({error}). Save the tokenizer again.") from None


def _locate(name: str) -> Path:
    """The tokenizer.json that a file, folder or hub name stands for. The folder may have other files instead."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    folder = path if os.path.isdir(path) else _download(name)
    if not has_tokenizer(folder):
        raise InputError(f"data.tokenizer: {name} has no tokenizer.json. {_WRITE_ONE}")
    return folder / FILES[0]


def _download(name: str) -> Path:
    mend = "Give `bytes`, a tokenizer.json, its folder, or a name on the Hugging Face Hub."
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".json"):
        raise InputError(f"data.tokenizer: {name!r} does not exist. {mend}")
    import huggingface_hub  # slow to import, and most runs do not need it

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=HUB_FILES))
    except Exception as error:  # the types depend on the hub library's release and HTTP client
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"data.tokenizer: {name!r} is no file or folder, and downloading it failed ({cause}). {mend}"
        ) from None
