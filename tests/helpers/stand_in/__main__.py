"""`PYTHONPATH=tests/helpers python -m stand_in ARGUMENTS` is `nonuniform ARGUMENTS` on the checked stand-in."""

import os
import sys
import tempfile
from pathlib import Path

import stand_in
from moe.cli import main
from nonuniform.launcher import fork_server

fork_server._PRELOADED += ("stand_in",)
with tempfile.TemporaryDirectory() as folder:
    os.environ.update(stand_in.environment(folder) | os.environ)
    print("these GPUs are the stand-in's: all runs on CPUs", file=sys.stderr)
    status = main()
    print(f"the stand-in carried {stand_in.check(Path(folder))} launches, all by NCCL's rules", file=sys.stderr)
sys.exit(status)
