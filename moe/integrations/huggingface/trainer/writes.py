"""Files that the leader writes. It may die unnoticed before they are whole."""

import atexit
from collections.abc import Callable

from moe.integrations.huggingface.trainer.team import Team, exchange
from nonuniform.comm.mesh import Mesh
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Answer, Failed


class Writes:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._asked: dict[str, Callable[[], object]] = {}
        self._written: set[str] = set()
        self._deferring = False

    def now(self, what: str, write: Callable[[], object]) -> None:
        """All ranks call `write`, until one that led throughout has outlived it."""
        while not any(self._team.tell(what, self._lead(write)).values()):
            pass

    def defer(self) -> None:
        """Training has ended. From now on, `by_the_end` holds."""
        self._deferring = True
        atexit.register(self._settle)

    def by_the_end(self, what: str, write: Callable[[], object]) -> None:
        """Call `write`, and again as the script ends if its leader is gone. A script may ask on the leader alone."""
        led = self._lead(write)
        if self._deferring:
            self._asked[what] = write
            self._written = self._written | {what} if led else self._written - {what}

    def _lead(self, write: Callable[[], object]) -> bool:
        led = self._team.engine.is_leader
        write()
        return led and self._team.engine.is_leader

    def _settle(self) -> None:
        try:
            while missing := self._missing():
                for what in (what for what in missing if what in self._asked):
                    self.by_the_end(what, self._asked[what])
        except Exception as error:  # `atexit` would only print it.
            message = f"the Trainer's last files may be missing ({', '.join(self._asked)}): {error}"
            Client.current().ask(Failed("error", message), Answer)  # The answer ends the process.

    def _missing(self) -> list[str]:
        team = self._team

        def compare(mesh: Mesh) -> dict[int, tuple[list[str], list[str]]]:
            # Who leads is known only here, after any regrouping.
            return exchange(mesh.world, (list(self._asked) * team.engine.is_leader, list(self._written)))

        # Not booked as waiting for a peer, since one rank may have long work of its own to finish.
        with team.job.mesh.meter.doing("storage"):
            told = team.driver.together("the end of the Trainer's script", compare).values()
        return [what for asked, _ in told for what in asked if not any(what in written for _, written in told)]
