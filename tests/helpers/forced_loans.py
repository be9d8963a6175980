"""Recipes that record the rows that are lent, and that lend whether or not it pays."""

import json
import os
from dataclasses import replace

import numpy as np

from moe.training import trainer
from moe.training.recipe import native
from nonuniform.comm import lending
from nonuniform.partition.layout import Scope
from nonuniform.partition.shares import NO_LOANS, Loans
from nonuniform.runtime.step_planner import StepPlanner

SHARE = 0.4


def loans_between(groups, speeds, pp):
    """In each stage, every group that is slower than the fastest lends to all that are not."""
    pace = speeds[groups.ranks].sum(axis=1).reshape(pp, -1)
    whole = (pace > 0).all(axis=0)  # A team with a takeover neither lends nor helps.
    loans = []
    for stage, row in enumerate(pace):
        lenders, helpers = (
            np.flatnonzero(whole & mask) + stage * len(row) for mask in (row < row.max(), row == row.max())
        )
        loans += [(lender, helper, SHARE / len(helpers)) for lender in lenders for helper in helpers]
    return Loans(*map(np.array, zip(*loans, strict=True))) if loans else NO_LOANS


def watched(setup):
    """The planner's own loans. Each rank logs what it sends and gets, for `lent`."""
    plan, observe, find, step = StepPlanner.plan, StepPlanner.observe, lending._find_rows, {}

    def noting(planner, training, *arguments):
        planned = plan(planner, training, *arguments)
        step.update(step=planned.number, training=training)
        return planned

    def logging(tokens, scope, name):
        rows = find(tokens, scope, name)
        if rows is not None:
            entry = step | {"rank": tokens.mesh.rank, "scope": scope.value, "lends": rows.lends, "peers": rows.peers}
            entry["name"] = name
            with (setup.config.output / f"loans-{os.getpid()}.jsonl").open("a") as log:
                print(json.dumps(entry), file=log)
        return rows

    def observing(planner, planned, totals, *arguments):
        if planned.sync is not None and planner._manager.is_leader:
            np.save(setup.config.output / f"work-{planned.number}.npy", totals.work)
        observe(planner, planned, totals, *arguments)

    StepPlanner.plan, StepPlanner.observe, lending._find_rows = noting, observing, logging
    trainer.NATIVE = setup.recipe  # The model is the trainer's own, so it may lend.
    return native(setup)


def forced(setup):
    """Every damaged or slow group lends `SHARE` of its tokens, in validations too. Odd steps have a stride of 2."""
    plan = StepPlanner.plan

    def lending_plan(planner, *arguments):
        planned = plan(planner, *arguments)
        shares, layout, speeds = planned.shares, planned.plan.layout, planned.plan.speeds
        dense, experts = (loans_between(layout.scopes[s], speeds, layout.pp) for s in (Scope.REPLICA, Scope.GROUP))
        working = layout.by_replica(speeds).reshape(layout.teams, -1).any(axis=1)
        passes = np.where(working, shares.passes.max(), shares.passes)
        stride = 1 + planned.number % 2
        layers = planner._share_planner.lends_for(stride)
        shares = replace(shares, passes=passes, dense=dense, experts=experts, stride=stride, lends_for=layers)
        return replace(planned, shares=shares)

    StepPlanner.plan = lending_plan
    return watched(setup)


def _lenders_entries(run, step, scope, training):
    lines = (line for path in run.setup.config.output.glob("loans-*") for line in path.read_text().split("\n")[:-1])
    return [
        entry
        for entry in map(json.loads, lines)
        if entry["lends"] and entry["training"] == training
        if step in (None, entry["step"]) and scope in (None, entry["scope"])
    ]


def lent(run, step=None, scope=None, training=True):
    """The pairs of ranks between which rows were lent, in one step or in any."""
    entries = _lenders_entries(run, step, scope, training)
    return {(entry["rank"], int(peer)) for entry in entries for peer in entry["peers"]}


def lending_layers(run, step):
    """The numbers of the layers in which rows were lent."""
    return {int(entry["name"].split(".")[1]) for entry in _lenders_entries(run, step, None, True)}


def work(run, step):
    """[world]: the multiply-adds that the ranks have reported for a step."""
    return np.load(run.setup.config.output / f"work-{step}.npy")
