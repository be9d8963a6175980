"""From files to batches of token ids. NumPy only, so that input is checked before torch loads."""

from moe.data.prepare import prepare_tokens
from moe.data.samples import Samples
from moe.data.tokens import TokenFile

__all__ = ["Samples", "TokenFile", "prepare_tokens"]
