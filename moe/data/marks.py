"""Token ids that also say where documents begin, and which tokens count in the loss.

The marks are the low bits of each stored value, so digests, checksums and splits cover them as they do the ids.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from moe.data.chat import Turn
from moe.data.rows import Completion, Conversation, Document, Text
from moe.data.tokenizer import BATCH_CHARS, LEAD_CHARS, Tokenizer, cut
from moe.data.tokens import BEGINS, IGNORED, MARK_BITS


class _Piece(NamedTuple):
    lead: str
    """The end of the document's previous piece. Its first piece has none."""
    text: str
    counted: bool
    start: Sequence[int] = ()
    """Ids that come before the text, and never count."""


class _Chat(NamedTuple):
    text: str
    turns: list[Turn]


_Part = _Piece | _Chat | None  # None is the end-of-text token after a document's pieces


class Marker:
    """Tokenizes documents of any kind. Each ends with the end-of-text token, and empty ones are left out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.stop_tokens: set[int] = set()
        """Those that have ended a completion or an assistant's turn so far."""
        self.unanswered = 0
        """The conversations so far in which no turn counts."""
        self.first_unanswered = ""

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        batch: list[_Part] = []
        chars = 0
        for document in documents:
            for part in self._parts(document):
                batch.append(part)
                chars += LEAD_CHARS + (len(part.text) if part else 0)
                if chars >= BATCH_CHARS:
                    yield self._encode_parts(batch)
                    batch, chars = [], 0
        yield self._encode_parts(batch)

    def notes(self) -> dict[str, Any]:
        """What a later start, which reads no row, must know of the documents."""
        return {"stops": sorted(self.stop_tokens), "unanswered": self.unanswered, "first": self.first_unanswered}

    def _parts(self, document: Document) -> Iterator[_Part]:
        if isinstance(document, Conversation):
            if document.messages:
                chat = _Chat(*self._tokenizer.chat_template(document.place).render(document))
                if not chat.turns:
                    self.unanswered += 1
                    self.first_unanswered = self.first_unanswered or document.place
                yield chat
            return
        texts: list[tuple[Text, bool]]
        start: Sequence[int] = ()
        if isinstance(document, Completion):
            texts = [([document.prompt], False), ([document.completion], True)]
            start = self._tokenizer.start
            self._note_stop(self._tokenizer.end_token)
        else:
            texts = [(document, True)]
        lead = ""
        for blocks, counted in texts:
            for text in cut(blocks):
                yield _Piece(lead, text, counted, () if lead else start)
                lead = text[-LEAD_CHARS:]
        if lead:
            yield None

    def _encode_parts(self, parts: list[_Part]) -> np.ndarray:
        pieces = iter(self._tokenizer.ids_after([(part.lead, part.text) for part in parts if isinstance(part, _Piece)]))
        chats = iter(self._tokenizer.ids_and_offsets([part.text for part in parts if isinstance(part, _Chat)]))
        blocks = [np.zeros(0, np.uint32)]
        for part in parts:
            if part is None:
                blocks.append(_marked(self._tokenizer.separator, counted=True, begins=False))
            elif isinstance(part, _Piece):
                if part.start:
                    blocks.append(_marked(part.start, counted=False, begins=True))
                blocks.append(_marked(next(pieces), part.counted, begins=not (part.lead or part.start)))
            else:
                blocks.append(self._marked_chat(part, *next(chats)))
        return np.concatenate(blocks)

    def _marked_chat(self, chat: _Chat, ids: list[int], offsets: list[tuple[int, int]]) -> np.ndarray:
        starts, stops = np.reshape(offsets, (-1, 2)).T
        counted = np.zeros(len(ids), bool)
        for turn in chat.turns:
            counted |= (starts < turn.stop) & (stops > turn.start)
            self._note_stop(turn.end_token)
        last = chat.turns[-1] if chat.turns else None
        end = len(chat.text.rstrip())
        # Without an end-of-turn token, the end of the document is all that can teach the model to stop.
        unclosed = last is not None and last.end_token is None and last.stop >= end
        if last is not None and unclosed:
            counted |= stops > last.start
            self._note_stop(self._tokenizer.end_token)
        separator = self._tokenizer.separator
        written = ids[: np.count_nonzero(starts < end)]
        ending = [] if written[-len(separator) :] == separator else separator
        return _marked(ids + ending, np.append(counted, np.full(len(ending), unclosed)), begins=True)

    def _note_stop(self, token: int | None) -> None:
        if token is not None:
            self.stop_tokens.add(token)


def _marked(ids: Sequence[int], counted: bool | np.ndarray, begins: bool) -> np.ndarray:
    values = np.array(ids, np.uint32) << MARK_BITS
    values |= np.where(counted, np.uint32(0), np.uint32(IGNORED))
    if begins:
        values[:1] |= BEGINS
    return values
