"""A step's loans and pooled teams as the `layout` event tells them."""

import math
from typing import Any

import numpy as np

from nonuniform.metrics.events import MOST_RANKS_IN_FULL
from nonuniform.partition.layout import Layout
from nonuniform.partition.shares import Shares
from nonuniform.partition.timing import team_loans

_MOST_LISTED = 8


def describe_shares(layout: Layout, shares: Shares) -> dict[str, Any]:
    """The `layout` event's `lent`, `pooled` and passes. A large job lists only the first few of the first two."""
    loans, pooled = team_loans(shares), np.flatnonzero(shares.pooled).tolist()
    totals = np.bincount(loans.lenders, loans.shares)
    lenders, fields = np.flatnonzero(totals), {}
    if layout.world > MOST_RANKS_IN_FULL:
        fields = {"lenders": len(lenders), "pooled_teams": len(pooled)}
        lenders, pooled = np.argsort(-totals, kind="stable")[: min(len(lenders), _MOST_LISTED)], pooled[:_MOST_LISTED]
    what = [kind for kind in ("dense", "experts") if len(getattr(shares, kind).shares)]
    lent = []
    for lender in lenders.tolist():
        (stage, team), own = divmod(lender, layout.teams), loans.lenders == lender
        helpers = dict(zip(map(str, loans.helpers[own] % layout.teams), loans.shares[own].tolist(), strict=True))
        loan = {"stage": stage, "lender": team, "what": what, "share": float(totals[lender]), "helpers": helpers}
        lent.append(loan | {"stride": math.ceil(shares.stride)})
    fields |= {"passes": int(shares.passes.max()), "widest_pass": shares.widest_pass}
    return fields | {"lent": lent, "pooled": pooled, "team_size": layout.team_size}
