"""A run's data under `data.packing`, with an index wherever samples are packed or masked."""

import sys
from dataclasses import replace

from moe.data import TokenFile
from moe.data.index import has_documents, indexed, split_between_documents
from moe.data.mixture import Mixture
from moe.data.packing import Rules
from moe.data.tokenizer import ByteTokenizer, load_tokenizer
from moe.training.config import Config
from nonuniform.errors import InputError


class Packer:
    """`tokenizer_named` is false if `bytes` is only the default, which says nothing about a file of ids."""

    def __init__(self, config: Config, tokenizer_named: bool) -> None:
        self._data = config.data
        self._by_document = config.data.packing == "documents"
        self._tokenizer = config.data.tokenizer or "bytes"
        known = self._by_document and (tokenizer_named or self._tokenizer != "bytes")
        self._end_token = load_tokenizer(self._tokenizer).end_token if known else None

    def check(self, tokens: TokenFile, what: str) -> None:
        """Refuse ready-made ids whose documents cannot be told apart."""
        if not self._by_document or tokens.marked:
            return
        mend = "set data.tokenizer to the one that made them, or data.packing to stream"
        if self._end_token is None or (self._tokenizer == "bytes" and tokens.max_id >= ByteTokenizer.vocab_size):
            raise InputError(
                f"data.packing is documents, but the end-of-text token of the ids in {what} is unknown; {mend}"
            )
        if not has_documents(tokens, self._rules(tokens)):
            raise InputError(
                f"data.packing is documents, but the ids in {what} never have the end-of-text token, "
                f"{self._end_token}; end each document with it, {mend}"
            )

    def split(
        self, tokens: TokenFile | Mixture, fraction: float
    ) -> tuple[TokenFile, TokenFile] | tuple[Mixture, Mixture]:
        """For training and for validation."""
        return tokens.split(fraction, self._split) if isinstance(tokens, Mixture) else self._split(tokens, fraction)

    def pack(self, tokens: TokenFile | Mixture, what: str) -> TokenFile | Mixture:
        if not isinstance(tokens, Mixture):
            return self._pack(tokens, what)
        sources = (replace(each, tokens=self._pack(each.tokens, f"{what} in {each.name}")) for each in tokens.sources)
        return Mixture(tuple(sources))

    def _split(self, tokens: TokenFile, fraction: float) -> tuple[TokenFile, TokenFile]:
        if self._by_document or tokens.marked:
            return split_between_documents(tokens, fraction, self._rules(tokens))
        return tokens.split(fraction)

    def _pack(self, tokens: TokenFile, what: str) -> TokenFile:
        if not (self._by_document or tokens.marked):
            return tokens
        tokens = indexed(tokens, self._rules(tokens), self._data.cache, what)
        assert tokens.index is not None
        if not tokens.index.samples:
            raise InputError(f"{what} has no document of two tokens or more; give more data")
        if not tokens.index.counted:
            raise InputError(
                f"{what} has no token that counts in the loss; give completions, or messages with the role `assistant`"
            )
        if self._by_document and tokens.stop_tokens and tokens.index.cuts:
            print(
                f"warning: {what} has documents that are too long for a data.seq_len of {self._data.seq_len}, and is "
                f"cut in {tokens.index.cuts:,} places; what follows a cut is trained on without its prompt",
                file=sys.stderr,
            )
        return tokens

    def _rules(self, tokens: TokenFile) -> Rules:
        return Rules(self._data.seq_len, self._by_document, tokens.marked, None if tokens.marked else self._end_token)
