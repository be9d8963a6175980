"""Shards and experts per rank, before and after each change of layout."""

import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from moe.report.log import Layout
from moe.report.words import describe_loans, number_runs

MAX_CHANGES = 20  # of each kind
MAX_RANKS = 64
MAX_LAYERS = 4
ABSENT = "none"
# For our own model's sets. Any other keeps the name that its model gave it.
LABELS = {
    "embedding.rows": "Embedding blocks",
    "attention.heads": "Query heads",
    "attention.kv_heads": "Key heads",
    "mlp.columns": "MLP blocks",
    "mlp.shared.columns": "Shared expert blocks",
    "mlp.experts": "Experts",
    "head.rows": "Output blocks",
}
_WHEN = {"step", "time"}


@dataclass(frozen=True)
class Change:
    title: str
    regrouped: bool
    columns: list[str]
    rows: dict[int, list[tuple[str, str]]]  # rank: (before, after) for each column
    ranks_left_out: int
    loans: list[str]


class Layouts:
    """The first layout and the latest changes. Routine rebalancing does not crowd out lost ranks."""

    def __init__(self) -> None:
        self.count = 0
        self._first: Layout | None = None
        self._last: Layout | None = None
        self._kept: dict[bool, deque[tuple[int, Layout, Layout]]] = {
            regrouped: deque(maxlen=MAX_CHANGES) for regrouped in (False, True)
        }

    def add(self, layout: Layout) -> None:
        if self._last is None:
            self._first = layout
        elif layout.shards and layout.model_dump(exclude=_WHEN) == self._last.model_dump(exclude=_WHEN):
            return  # Each launch and each new coordinator logs the layout again.
        else:
            self._kept[self._last.tp != layout.tp].append((self.count, self._last, layout))
        self._last = layout
        self.count += 1

    def changes(self) -> list[Change]:
        first = [_compare(self._first, self._first)] if self._first else []
        return first + [_compare(old, new) for _, old, new in sorted([*self._kept[False], *self._kept[True]])]


def _compare(old: Layout, new: Layout) -> Change:
    before, after = _holdings(old), _holdings(new)
    columns = list(before | after)
    if {*before["Speed"].values(), *after["Speed"].values()} <= {"1.00"} and "Speed" in columns:
        columns.remove("Speed")
    rows = {
        rank: [(before[column].get(rank, ABSENT), after[column].get(rank, ABSENT)) for column in columns]
        for rank in sorted(old.ranks | new.ranks)
    }
    moved = old.ranks ^ new.ranks
    telling = sorted(rows, key=lambda rank: (rank not in moved, -sum(a != b for a, b in rows[rank])))
    shown = {rank: rows[rank] for rank in sorted(telling[:MAX_RANKS])}
    return Change(_title(old, new), old.tp != new.tp, columns, shown, len(rows) - len(shown), _loans(new))


def _loans(layout: Layout) -> list[str]:
    lent = [loan.model_dump() for loan in layout.lent]
    return list(describe_loans(lent, layout.pooled, layout.team_size > 1, layout.pp > 1))


def _title(old: Layout, new: Layout) -> str:
    if old is new:
        return f"At the start: {_shape(new)} ranks"
    if old.tp != new.tp:
        who = _name(old.ranks - new.ranks, "out") + _name(new.ranks - old.ranks, "in")
        return f"Step {new.step:,}: {_shape(old)} → {_shape(new)} ranks{who}"
    changed = {
        "speeds changed": old.speeds != new.speeds,
        "batch shares changed": old.batch != new.batch,
        "loans changed": (old.lent, old.pooled) != (new.lent, new.pooled),
        "experts moved": _expert_ids(old) != _expert_ids(new),
    }
    what = ", ".join(words for words, happened in changed.items() if happened) or "units moved"
    return f"Step {new.step:,}: {what}, on the same {_shape(new)} ranks"


def _name(ranks: set[int], where: str) -> str:
    if len(ranks) > 3:
        return f", {len(ranks):,} ranks {where}"
    return "".join(f", rank {rank} {where}" for rank in sorted(ranks))


def _shape(layout: Layout) -> str:
    sizes = [len(replica) for replica in layout.tp]
    if len(sizes) <= 4:
        return "+".join(map(str, sizes))
    return " + ".join(f"{count}\N{MULTIPLICATION SIGN}{size}" for size, count in Counter(sizes).most_common())


def _holdings(layout: Layout) -> dict[str, dict[int, str]]:
    """{column: {rank: text}}, for the layout's ranks only."""
    ranks = layout.ranks
    table: dict[str, dict[int, str]] = defaultdict(dict)
    for index, replica in enumerate(layout.tp):
        table["Replica"].update(dict.fromkeys(replica, str(index)))
    for replica, batch in zip(layout.tp, layout.batch or [], strict=False):
        table["Replica's batch"].update(dict.fromkeys(replica, str(batch)))
    for stages in layout.stages if layout.stages and layout.pp > 1 else ():
        for number, stage in enumerate(stages):
            table["Stage"].update(dict.fromkeys(stage.ranks, str(number)))
            table["Layers"].update(dict.fromkeys(stage.ranks, number_runs(stage.layers) or ABSENT))
    if speeds := layout.speeds:
        table["Speed"] = {rank: f"{speeds[rank]:.2f}" for rank in ranks & speeds.keys()}
    units: dict[str, Counter[int]] = defaultdict(Counter)
    for name, counts in (layout.shards or {}).items():
        label = re.sub(r"^layers\.\d+\.", "", name)
        units[LABELS.get(label, label)].update(counts)
    layers = _expert_ids(layout)
    if layers:
        units["Experts"] = Counter({rank: sum(len(ids[rank]) for ids in layers) for rank in ranks})
    for name, counts in units.items():
        table[name] = {rank: str(counts[rank]) for rank in ranks}
    for index, ids in enumerate(layers[:MAX_LAYERS]):
        table[f"Expert ids, MoE layer {index}"] = {rank: number_runs(ids[rank]) or ABSENT for rank in ranks}
    return table


def _expert_ids(layout: Layout) -> list[dict[int, list[int]]]:
    """For each MoE layer, each rank's experts in order."""
    layers: list[dict[int, list[int]]] = []
    for layer in layout.experts or []:
        layers.append({rank: [] for rank in layout.ranks})
        for expert in sorted(layer):
            for rank in layer[expert]:
                layers[-1].setdefault(rank, []).append(expert)
    return layers
