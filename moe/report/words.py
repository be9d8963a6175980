"""Parts of a `layout` event in words, for the report, the terminal and `nonuniform plan`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

_MOST_LENDERS = 8


def number_runs(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5, 6] as 0-2,5,6."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def describe_loans(
    lent: Sequence[Mapping[str, Any]], pooled: Sequence[int], by_team: bool, staged: bool
) -> Iterator[str]:
    """A sentence for each lender in the event's `lent`, and one for its `pooled` teams.

    Without `by_team` each team is one replica. In a `staged` job the sentences name the stage.
    """
    who = "team" if by_team else "replica"
    for loan in lent[:_MOST_LENDERS]:
        lender = f"Stage {loan['stage']} of {who}" if staged else who.capitalize()
        what = " and ".join({"dense": "MLP", "experts": "expert"}.get(kind, kind) for kind in loan["what"])
        by_share = defaultdict(list)
        for helper, share in loan["helpers"].items():
            by_share[f"{share:.1%}"].append(int(helper))
        helpers = ", ".join(
            f"{share} to {f'each of {who}s' if len(takers) > 1 else who} {number_runs(sorted(takers))}"
            for share, takers in by_share.items()
        )
        sentence = f"{lender} {loan['lender']} lends {what} tokens: {helpers}."
        if (stride := loan.get("stride", 1)) > 1:
            sentence += (
                f" That is a mean: with a stride of {stride}, one layer in {stride} lends {stride} times as many."
            )
        yield sentence
    if len(lent) > _MOST_LENDERS:
        yield f"{len(lent) - _MOST_LENDERS} more groups lend tokens."
    if pooled:
        yield f"Sequences are shared by tokens in {who}{'s' * (len(pooled) > 1)} {number_runs(pooled)}."
