"""The `nonuniform` command. Each subcommand is a module here, with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

from nonuniform.errors import InputError, JobError

__all__ = ["main"]

COMMANDS = {
    "train": "train a MoE language model, or resume it",
    "run": "run your own script under supervision",
    "plan": "show the layout and memory of each rank, starting nothing",
    "export": "write a checkpoint's weights as a Hugging Face folder or a state dict",
    "status": "show a live job",
    "drain": "take a rank out of a live job gracefully",
    "join": "start a worker for an empty rank of a live job",
    "store": "run the coordinator of a multi-host job by itself",
    "report": "write RUN_DIR/report.html",
    "simulate": "estimate goodput at cluster scale",
    "fabric": "sweep the bandwidth of collectives",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may have letters that the locale lacks.
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    overview = argparse.ArgumentParser("nonuniform", description="MoE training that keeps going when GPUs fail.")
    commands = overview.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = overview.parse_args(arguments[:1]).command

    def command() -> int:
        module = importlib.import_module(f"moe.cli.{name}")  # Only this one, so that bad input is told quickly.
        parser = argparse.ArgumentParser(f"nonuniform {name}", description=COMMANDS[name])
        module.add_arguments(parser)
        # A script's own arguments must stay as they are; other commands take flags anywhere.
        parse = parser.parse_args if name == "run" else parser.parse_intermixed_args
        return module.run(parse(arguments[1:]))

    return exit_status(command)


def exit_status(command: Callable[[], int]) -> int:
    """Run `command`, turning the errors that are meant for users into a message and a status."""
    try:
        return command()
    except (InputError, JobError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
