"""Which host runs the coordinator, as etcd decides it: one key for each run, held under a lease."""

import base64
import contextlib
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

from nonuniform.coordinator.connection import parse_address
from nonuniform.coordinator.protocol import End, lease_seconds
from nonuniform.errors import InputError
from nonuniform.message import Message, decode, encode

T = TypeVar("T")


class Leader(Message):
    """The key's value while the job runs. Afterwards it is the job's `End`."""

    address: tuple[str, int] | None
    """None for the address at which the job began."""


class NoEtcdError(Exception):
    """No member of the etcd cluster has answered."""


def check_client() -> None:
    if find_spec("etcd3gw") is None:
        raise InputError("resilience.etcd needs the package etcd3gw; install nonuniform[etcd]")


class Election:
    """Its calls block, for at most a third of the lease for each member of the cluster."""

    def __init__(self, endpoints: str, run: str, heartbeat_seconds: float) -> None:
        check_client()
        from etcd3gw.client import Etcd3Client

        self._key, self._seconds = f"/nonuniform/{run}/coordinator", lease_seconds(heartbeat_seconds)
        addresses = map(parse_address, endpoints.split(","))
        self._clients = [Etcd3Client(*address, timeout=self._seconds / 3, api_path="/v3/") for address in addresses]
        for client in self._clients:
            client.session.trust_env = False  # A proxy for downloads is not the way to the cluster's own hosts.
        self._expires = 0.0
        self._resigned = threading.Event()

    def look(self) -> Leader | End | None:
        """The holder of the key, or how the job has ended, or None if the key is free."""
        values = self._call(lambda client: client.get(self._key))
        with contextlib.suppress(ValueError):
            if values and isinstance(value := decode(values[0]), Leader | End):
                return value
        return None

    def claim(self, leader: Leader) -> int | None:
        """Take the key, if it is free or has this value already, and keep it. Returns an epoch above all before."""
        asked = time.monotonic()
        lease = self._call(lambda client: client.lease(self._seconds).id)
        key, value = (base64.b64encode(data).decode() for data in (self._key.encode(), encode(leader)))
        put = [{"request_put": {"key": key, "value": value, "lease": lease}}]
        for condition in ({"target": "CREATE", "create_revision": 0}, {"target": "VALUE", "value": value}):
            request = {"compare": [{"key": key, "result": "EQUAL", **condition}], "success": put}
            result = self._call(lambda client, request=request: client.transaction(request))  # type: ignore[misc]
            if result.get("succeeded"):
                self._expires = asked + self._seconds
                threading.Thread(target=self._keep, args=(lease,), name="nonuniform.lease", daemon=True).start()
                return int(result["header"]["revision"])
        return None

    @property
    def has_lapsed(self) -> bool:
        """It turns true before etcd frees the key, since it counts from when the last renewal was asked for."""
        return time.monotonic() >= self._expires

    def resign(self, end: End, seconds: float) -> None:
        """Leave `end` in the key for `seconds`, so that a host that was cut off does not revive the job."""
        self._resigned.set()
        with contextlib.suppress(NoEtcdError):
            short = End(end.status, end.message[-2000:])
            self._call(lambda client: client.put(self._key, encode(short), client.lease(int(seconds) + 1)))

    def _keep(self, lease: int) -> None:
        from etcd3gw.lease import Lease

        while not self._resigned.wait(self._seconds / 8) and not self.has_lapsed:
            asked = time.monotonic()
            with contextlib.suppress(NoEtcdError):
                renewed = self._call(lambda client: Lease(lease, client).refresh()) > 0
                self._expires = asked + self._seconds if renewed and not self.has_lapsed else 0.0

    def _call(self, request: Callable[[Any], T]) -> T:
        """Ask the members in turn, starting with the one that answered last."""
        from etcd3gw.exceptions import Etcd3Exception

        for index, client in enumerate(clients := self._clients):
            try:
                result = request(client)
            except (Etcd3Exception, OSError, KeyError) as error:  # The last is etcd's reply while it has no leader.
                reason = type(error).__name__
                continue
            self._clients = clients[index:] + clients[:index]
            return result
        raise NoEtcdError(reason)
