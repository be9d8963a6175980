"""Loggers that follow a live job's event log. Each is a process of its own, so none can hold up or end the job."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from moe.report.tensorboard import write_tensorboard
from moe.report.wandb import write_wandb
from nonuniform.errors import InputError
from nonuniform.metrics.appender import warn
from nonuniform.metrics.events import EVENTS
from nonuniform.processes import PYTHON, python_environment

Kind = Literal["tensorboard", "wandb"]

CLOSE_SECONDS = 60
"""How long a logger may take to catch up once the job has ended."""
_POLL_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 600.0


def check_installed(kind: Kind) -> None:
    spec = find_spec(kind)
    if spec is None or spec.origin is None:  # The latter is only a folder of that name, as both libraries leave.
        raise InputError(f"logging.{kind} needs the {kind} package; pip install 'nonuniform[{kind}]', or unset it")


class Logger:
    """Keeps one logger's process running. Since that starts from the top of the log, a restart loses nothing."""

    def __init__(self, kind: Kind, run_dir: Path, options: dict[str, Any]) -> None:
        self._kind, self._run_dir, self._options = kind, run_dir, options
        self._ended, self._given_up = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_running, name=f"nonuniform.{kind}", daemon=True)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Wait a bounded time for it to catch up."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._given_up.set()
            warn(f"logging.{self._kind} may lack the last steps: it has not caught up within {CLOSE_SECONDS} s")
            if self._process is not None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _keep_running(self) -> None:
        pause, is_last = _FIRST_RETRY_SECONDS, False
        while not is_last:
            is_last = self._ended.is_set()
            problem = self._run_once()
            if problem is None or self._given_up.is_set():
                return
            sequel = f"the metrics are still in {EVENTS}" if is_last else "it will start again, and catch up"
            warn(f"logging.{self._kind} has failed ({problem}); {sequel}")
            self._ended.wait(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _run_once(self) -> str | None:
        """Returns what went wrong. The process reads on until its input is closed, as by the death of this one."""
        try:
            with subprocess.Popen(
                [*PYTHON, __name__, self._kind, str(self._run_dir)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=python_environment(),
                start_new_session=True,  # A terminal's Ctrl-C ends the job first.
            ) as process:
                self._process = process
                assert process.stdin is not None
                process.stdin.write(json.dumps(self._options).encode() + b"\n")
                process.stdin.flush()
                while process.poll() is None and not self._ended.wait(_POLL_SECONDS):
                    pass
        except OSError as error:
            return str(error)
        return f"exit status {process.returncode}" if process.returncode else None


def _main(kind: str, run_dir: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process of the job.
    options, ended, is_last = json.loads(sys.stdin.buffer.readline()), threading.Event(), False

    def await_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()
        time.sleep(2 * CLOSE_SECONDS)  # The launcher, which would have ended this process by now, has died.
        os._exit(1)

    def wait() -> bool:
        """True once more after the end, for the last lines."""
        nonlocal is_last
        was_last, is_last = is_last, ended.wait(_POLL_SECONDS)
        return not was_last

    threading.Thread(target=await_end, daemon=True).start()
    try:
        if kind == "wandb":
            write_wandb(Path(run_dir), wait, options)
        else:
            write_tensorboard(Path(run_dir), wait)
    except Exception as error:  # The types depend on the library and its release.
        warn(f"logging.{kind}: {error}")
        os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
