"""An agent's way to the coordinator: getting the secret, and connecting."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from nonuniform.coordinator.connection import MAX_MESSAGE_BYTES, Address
from nonuniform.coordinator.run_folder import read_secret
from nonuniform.coordinator.secret import DENIED, ENROL, TOKEN_BYTES, Proof, WrongSecretError, given_secret

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextlib.asynccontextmanager
async def _open(address: Address) -> AsyncIterator[Streams]:
    """The connection stays open only if the block ends without an error."""
    reader, writer = await asyncio.open_connection(*address, limit=MAX_MESSAGE_BYTES)
    try:
        yield reader, writer
    except BaseException as error:
        writer.close()
        if isinstance(error, asyncio.IncompleteReadError):
            raise ConnectionResetError("the connection was closed") from None
        raise


async def connect(address: Address, secret: str) -> Streams:
    """Raises `OSError`, which is a `WrongSecretError` unless both ends have the same `secret`."""
    async with _open(address) as (reader, writer):
        proof = Proof(secret, await reader.readexactly(TOKEN_BYTES))
        writer.write(proof.reply)
        proof.check(await reader.readexactly(TOKEN_BYTES))
    return reader, writer


async def find_secret(address: Address, output: Path | None) -> str:
    """The secret for a host that does not run the coordinator. Raises `OSError` if there is none yet.

    The first host of a `nonuniform store` has to be given it, since only that host's config says where to write it.
    """
    if (given := given_secret()) is not None:
        return given
    if output is not None and (written := read_secret(output)) is not None:
        with contextlib.suppress(WrongSecretError):  # An earlier launch may have left it.
            (await connect(address, written))[1].close()
            return written
    async with _open(address) as (reader, writer):
        await reader.readexactly(TOKEN_BYTES)
        writer.write(ENROL)
        answer = await reader.readexactly(TOKEN_BYTES)
    writer.close()
    if answer == DENIED:
        raise WrongSecretError("it was not given the secret")
    return answer.hex()
