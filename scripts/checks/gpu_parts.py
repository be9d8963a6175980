"""Runs all that needs a GPU, part by part, and writes one short result file.

Each part is a process with a deadline. One that exceeds it has the stacks of all its processes printed, and is ended.
"""

import argparse
import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
MODULES = (
    *("torch", "numpy", "scipy", "safetensors", "pydantic", "yaml", "rich", "tokenizers", "huggingface_hub", "nccl"),
    *("msgspec", "transformers", "psutil", "pytest", "pytest_timeout", "xdist"),
)
DUMP_SECONDS = 1


class Budget(NamedTuple):
    """In seconds. The total leaves a little of 8 minutes for starting up and for the last dump of stacks."""

    total: float = 460
    least: float = 30
    """What each part gets, whatever the earlier ones took."""
    most: float = 100

    def deadline(self, spent: float, parts_after: int) -> float:
        return min(self.most, self.total - spent - parts_after * (self.least + DUMP_SECONDS))


class Part(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""


def pytest_part(name: str, *tests: str) -> Part:
    chosen = [test if test.endswith(".py") else f"tests/gpu/test_gpu.py::test_{test}" for test in tests]
    return Part(name, ["-m", "pytest", "-q", "-s", "--tb=short", "-p", "no:cacheprovider", *chosen])


PARTS = [
    pytest_part("bfloat16", "bfloat16_follows_transformers"),
    pytest_part("empty_expert", "an_empty_expert_gets_a_zero_gradient"),
    pytest_part("attention", "tests/gpu/test_gpu_attention.py"),
    pytest_part("kill_in_dispatch", "a_kill_over_nccl[dispatch]"),
    pytest_part("kill_in_backward", "a_kill_over_nccl[backward]"),
    pytest_part("kill_in_recovery", "a_kill_over_nccl[recovery]"),
    pytest_part("rejoin", "a_rejoin_over_nccl"),
    pytest_part("freeze", "a_freeze_over_nccl"),
    pytest_part("gloo", "a_kill_over_gloo", "a_moe_layer_on_one_rank_does_not_synchronise"),
    Part("timings", ["-m", "benchmarks", "clocked"]),
]
ENGINE = pytest_part("transformer_engine", "tests/integrations/test_transformer_engine.py")
DESCRIBE = """
import torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"torch {torch.__version__}, {len(gpus)} x {gpus[0]}, NCCL {torch.cuda.nccl.version()}" if gpus else "")
"""


def run_part(part: Part, seconds: float) -> tuple[str, str]:
    """Its verdict, and all that it printed."""
    paths = [str(ROOT), str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, env=variables, stdout=log, stderr=log)
        try:
            verdict = "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "HUNG"
            dump_and_end(process)
        log.seek(0)
        return verdict, log.read()


def dump_and_end(process: subprocess.Popen[bytes]) -> None:
    """On SIGABRT, Python's fault handler prints every thread's stack."""
    import psutil

    # Workers first, since they die with their parents.
    family = [*reversed(psutil.Process(process.pid).children(recursive=True)), psutil.Process(process.pid)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGABRT)
            time.sleep(DUMP_SECONDS / len(family))
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run_parts(parts: list[Part], budget: Budget, heading: str, result: Path) -> bool:
    """Write `result` anew after each part, so that it is there whatever happens. True if all passed."""
    lines, passed = [heading], True
    print(heading, flush=True)
    start = time.monotonic()
    for number, part in enumerate(parts, 1):
        began = time.monotonic()
        verdict, printed = run_part(part, budget.deadline(began - start, len(parts) - number))
        said = [f"{part.name}: {verdict} in {time.monotonic() - began:.0f} s"]
        if verdict == "passed":
            pattern = r"^figure: (.*)|^\d+ passed, (\d+ skipped)" if "pytest" in part.arguments else r"^ +(\S.*)"
        else:
            pattern, passed = r"^E  +(\S.{0,200})", False
            print(printed, file=sys.stderr)
        said += [f"  {match[match.lastindex or 0]}" for match in re.finditer(pattern, printed, re.MULTILINE)][:4]
        print(*said, sep="\n", flush=True)
        lines += said
        result.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return passed


def main() -> int:
    everything = [*PARTS, *[ENGINE] * bool(find_spec("transformer_engine"))]
    names = [part.name for part in everything]
    parser = argparse.ArgumentParser("scripts/test_gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, on the tests' stand-in for NCCL")
    parser.add_argument("--output", type=Path, default=Path("runs/test_gpu.txt"), help="default: %(default)s")
    parser.add_argument("--check", action="store_true", help="only check that this Python has the dependencies")
    args = parser.parse_args()
    if missing := [name for name in MODULES if not find_spec(name)]:
        print(f"{sys.executable} lacks {', '.join(missing)}", file=sys.stderr)
        return 2
    if args.check:
        return 0
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(names)}")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.touch()
    except OSError as error:
        parser.error(f"--output: cannot write {args.output}: {error.strerror}")

    parts = [part for part in everything if part.name in (args.names or names)]
    budget = Budget()
    if args.rehearse:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": "--rehearse"}
        heading = "A rehearsal on CPUs, with the stand-in for NCCL. No figure here is a GPU's."
        budget = Budget(*(3 * seconds for seconds in budget))  # CPUs may be few and busy.
    elif not (heading := subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True, timeout=60).strip()):
        parser.error("torch sees no GPU; to try the parts without one, pass --rehearse")
    heading += f"\n{len(parts)} of {len(everything)} parts, on {time.strftime('%Y-%m-%d')}, with {sys.executable}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    passed = run_parts(parts, budget, heading, args.output)
    print(f"wrote {args.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
