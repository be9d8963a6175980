"""The run's secret, and how both ends of a connection prove that they have it without sending it.

The coordinator sends a challenge. The other end replies with its proof and a challenge of its own, and the coordinator
answers that. A host that cannot read the secret anywhere replies with `ENROL` instead, and may be given it.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Callable

from nonuniform.errors import InputError

VARIABLE = "NONUNIFORM_SECRET"
TOKEN_BYTES, REPLY_BYTES = 32, 64
PROOF_SECONDS = 5
ENROL = bytes(REPLY_BYTES)
DENIED = bytes(TOKEN_BYTES)
_LEAST_CHARACTERS = 16


class WrongSecretError(ConnectionError):
    """The two ends do not have the same secret."""


def new_token() -> bytes:
    return secrets.token_bytes(TOKEN_BYTES)


def given_secret() -> str | None:
    """The secret that follows from the user's variable, if that is set."""
    if (text := os.environ.get(VARIABLE)) is None:
        return None
    if len(text) < _LEAST_CHARACTERS:
        raise InputError(
            f"{VARIABLE} must have at least {_LEAST_CHARACTERS} characters, such as `openssl rand -hex 32`"
        )
    return hashlib.sha256(os.fsencode(text)).hexdigest()


class Proof:
    """The connecting end's part."""

    def __init__(self, secret: str, challenge: bytes) -> None:
        own = new_token()
        self.reply = _sign(secret, b"peer", challenge) + own
        self._expected = _sign(secret, b"coordinator", own)

    def check(self, answer: bytes) -> None:
        if not hmac.compare_digest(answer, self._expected):
            raise WrongSecretError("the coordinator has another secret")


class Gate:
    """The coordinator's part. `may_enrol` is asked, and so counts, each time that a host wants the secret."""

    def __init__(self, secret: str, may_enrol: Callable[[], bool] = lambda: False) -> None:
        self._secret, self._may_enrol = secret, may_enrol

    def answer(self, challenge: bytes, reply: bytes) -> tuple[bytes, bool]:
        """What to send back, and whether the connection has proved the secret."""
        if reply == ENROL:
            return bytes.fromhex(self._secret) if self._may_enrol() else DENIED, False
        if not hmac.compare_digest(reply[:TOKEN_BYTES], _sign(self._secret, b"peer", challenge)):
            return DENIED, False
        return _sign(self._secret, b"coordinator", reply[TOKEN_BYTES:]), True


def _sign(secret: str, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + challenge, "sha256")
