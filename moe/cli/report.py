"""`nonuniform report`"""

import argparse
from pathlib import Path

from moe.report import write_report, write_tensorboard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--tensorboard", action="store_true", help="also write RUN_DIR/tensorboard")


def run(args: argparse.Namespace) -> int:
    print(write_report(args.run_dir))
    if args.tensorboard:
        print(write_tensorboard(args.run_dir))
    return 0
