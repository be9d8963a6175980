"""`nonuniform train`"""

import argparse
import sys
from collections.abc import Sequence

from moe.cli.display import Display, conclude
from moe.training.config import Config
from moe.training.launch import launch
from moe.training.origin import model_warnings
from moe.training.prepare import finished_at, prepare, rounding_warnings
from moe.training.setup import NATIVE
from nonuniform.config.loader import load_config, split_arguments
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.torchrun import leave_torchrun_group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="[CONFIG] [section.key=value ...]")


def run(args: argparse.Namespace) -> int:
    return train(args.words)


def train(words: Sequence[str], recipe: str = NATIVE) -> int:
    """Train what `recipe` builds, as `[CONFIG] [key=value ...]` say."""
    leave_torchrun_group()
    config, cluster = load_config(Config, *split_arguments(words)), Cluster.detect()
    cluster.ranks(config.parallel.world)
    setup = prepare(config, cluster.hosts, recipe)
    if (step := finished_at(setup.config)) is not None:
        print(f"{config.output} has already finished, at step {step}; raise train.steps to go on")
        return 0
    for warning in [*rounding_warnings(config), *model_warnings(config, setup)] if cluster.index == 0 else ():
        print(f"warning: {warning}", file=sys.stderr)
    with Display() as display:
        outcome = launch(setup, cluster, display)
    return conclude(outcome)
