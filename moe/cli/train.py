"""`nonuniform train`"""

import argparse
import sys
from collections.abc import Sequence

from moe.cli.display import Display, conclude
from moe.report.live import check_installed
from moe.training.cautions import unused_keys
from moe.training.config import Config
from moe.training.launch import launch
from moe.training.origin import model_warnings
from moe.training.prepare import finished_at, prepare, rounding_warnings
from moe.training.schedule import jump_warning
from moe.training.setup import NATIVE, Setup
from moe.training.stage import stage_warnings
from nonuniform.checkpoint.format import newest_checkpoint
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
    if config.logging.tensorboard:
        check_installed("tensorboard")
    if config.logging.wandb is not None:
        check_installed("wandb")
    setup = prepare(config, cluster.hosts, recipe)
    if (step := finished_at(setup.config)) is not None:
        print(f"{config.output} has already finished, at step {step}; raise train.steps to go on")
        return 0
    for warning in _warnings(config, setup) if cluster.index == 0 else ():
        print(f"warning: {warning}", file=sys.stderr)
    with Display() as display:
        outcome = launch(setup, cluster, display)
    return conclude(outcome)


def _warnings(config: Config, setup: Setup) -> list[str]:
    warnings = [*rounding_warnings(config), *model_warnings(config, setup), *stage_warnings(config, setup)]
    warnings += unused_keys(config)
    found = newest_checkpoint(setup.config.output)
    if found is not None and (step := found[1].progress.step):
        jump = jump_warning(Setup.saved_in(*found[:2]).config.train, config.train, step)
        warnings += [jump] if jump else []
    return warnings
