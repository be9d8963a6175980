"""The document in a row of JSON Lines or Parquet. Errors are phrased to follow the row's place."""

import re
from collections.abc import Collection, Mapping

from nonuniform.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")


def needed_keys(keys: Collection[str], text_key: str) -> list[str]:
    """Those of a row's `keys` that its document is made of."""
    if text_key not in keys:
        found = ", ".join(repr(key[:40]) for key in list(keys)[:10]) or "none"
        raise InputError(f"has no key {text_key!r} (its keys: {found}). Add it, or set data.text_key.")
    return [text_key]


def row_text(row: Mapping[str, object], text_key: str) -> str:
    (key,) = needed_keys(row, text_key)
    text = row[key]
    if not isinstance(text, str):
        raise InputError(f"has no string under {key!r}. Remove it, or set data.text_key.")
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise InputError(f"holds half of a surrogate pair, {half[0]!a}. Remove that escape.")
    return text
