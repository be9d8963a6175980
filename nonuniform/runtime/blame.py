"""From signs of wrong numbers to the ranks that made them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Ints, Layout, Mask
from nonuniform.state.audit import Damage

_MOST_NAMED = 8


class Finding(NamedTuple):
    rank: int | None
    """None if it cannot be traced to one."""
    what: str


def trace(layout: Layout, ranks: Ints, signs: dict[str, Mask], how: str) -> list[Finding]:
    """`signs` says which of `ranks` have each value wrong, in the order in which a pass makes those values.

    A wrong value spreads within a team as the pass goes on. So only each team's earliest sign counts, and it names a
    rank only if no other there has it. If that would name most ranks, the cause is not their hardware. A pipeline's
    loss names nobody, since any stage may have spoilt it.
    """
    groups, findings = layout.team[ranks], []
    for group in np.unique(groups[np.any(list(signs.values()), axis=0)]):
        in_group = {value: ranks[sign & (groups == group)].tolist() for value, sign in signs.items()}
        value, wrong = next((value, wrong) for value, wrong in in_group.items() if wrong)
        if value == "loss" and layout.pp > 1:
            findings.append(Finding(None, f"the loss of the pipeline of {name_ranks(wrong)} {how}"))
        elif len(wrong) == 1:
            findings.append(Finding(wrong[0], f"its {value} {how}"))
        else:
            findings.append(Finding(None, f"the {value} of {name_ranks(wrong)}, which exchange tokens, {how}"))
    named = [finding.rank for finding in findings if finding.rank is not None]
    if len(named) > max(len(ranks) // 2, 1):
        return [Finding(None, f"the loss or gradient of {name_ranks(named)} {how}")]
    return findings


def explain(damage: Sequence[Damage]) -> list[Finding]:
    """One finding for each rank that has odd copies, and one for all the units that cannot be repaired."""
    lost = [each for each in damage if not each.repairable]
    mend = "" if lost else "; it was repaired from the other copies"
    findings = []
    for rank in sorted({rank for each in damage if each.repairable for rank in each.ranks}):
        own = [each for each in damage if each.repairable and rank in each.ranks]
        fault = "differs from the others" if own[0].finite else "is not finite"
        findings.append(Finding(rank, f"its copy of {_name_units(own)} {fault}{mend}"))
    if lost:
        fault = "differ, and none has a majority" if lost[0].finite else "are not finite"
        findings.append(Finding(None, f"the copies of {_name_units(lost)} on {name_ranks(lost[0].ranks)} {fault}"))
    return findings


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def _name_units(damage: Sequence[Damage]) -> str:
    more = f" (and of {len(damage) - 1} more units)" if len(damage) > 1 else ""
    return f"unit {damage[0].unit} of {damage[0].name}{more}"
