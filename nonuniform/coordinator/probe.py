"""Finding the ranks whose data links are down while their heartbeats arrive, by having pairs of ranks exchange data."""

from collections import Counter
from collections.abc import Hashable, Mapping

_BLIND_ROUNDS = 3
"""The rounds in which no pair may work before the search is given up. Three ranks have three pairs."""
_MOST_FAILURES = 2


class LinkProbe:
    """A rank is sound once it has worked in a pair, and faulty if it fails twice, the last time with a sound rank."""

    def __init__(self, hosts: Mapping[int, Hashable]) -> None:
        """`hosts` has each member's host."""
        self._hosts, self._order = hosts, sorted(hosts)
        self._one_host = len(set(hosts.values())) == 1
        self.sound: set[int] = set()
        self.faulty: set[int] = set()
        self._failures: Counter[int] = Counter()
        self._rounds = 0
        self._pairs: list[tuple[int, int]] = []
        self._partners: dict[int, int] = {}
        self._awaited: set[int] = set()
        self._passed: set[int] = set()

    def next_round(self) -> list[tuple[int, int]]:
        """Judge the last round, in which a rank that has not reported has failed. No pairs means that it is over."""
        self._judge()
        self._pairs = self._with_sound_ranks() if self.sound else self._blind()
        self._partners = dict(self._pairs) | {second: first for first, second in self._pairs}
        self._awaited, self._passed = set(self._partners), set()
        self._rounds += 1
        return self._pairs

    def report(self, rank: int, passed: bool) -> None:
        if rank in self._awaited:
            self._awaited -= {rank} if passed else {rank, self._partners[rank]}
            self._passed |= {rank} if passed else set()

    @property
    def has_all_reports(self) -> bool:
        return not self._awaited

    def _judge(self) -> None:
        for pair in self._pairs:
            if self._passed.issuperset(pair):
                self.sound.update(pair)
                continue
            self._failures.update(pair)
            if pair[1] in self.sound and self._failures[pair[0]] >= _MOST_FAILURES:
                self.faulty.add(pair[0])

    def _blind(self) -> list[tuple[int, int]]:
        """Each rank with the one half the job away, which is on another host."""
        count = len(self._order)
        if self._rounds >= min(_BLIND_ROUNDS, count):
            return []
        order = self._order[self._rounds :] + self._order[: self._rounds]
        return [pair for pair in zip(order, order[(count + 1) // 2 :], strict=False) if self._tests_links(*pair)]

    def _with_sound_ranks(self) -> list[tuple[int, int]]:
        pairs, free = [], sorted(self.sound, reverse=self._rounds % 2 == 0)
        for rank in sorted(self._hosts.keys() - self.sound - self.faulty):
            if (partner := next((other for other in free if self._tests_links(rank, other)), None)) is not None:
                free.remove(partner)
                pairs.append((rank, partner))
        return pairs

    def _tests_links(self, first: int, second: int) -> bool:
        """Two ranks of one host can talk although that host is cut off from the others."""
        return self._one_host or self._hosts[first] != self._hosts[second]
