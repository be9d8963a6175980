"""Time the healthy step and the stall after a kill, in this checkout and in an earlier revision, in turns.

python scripts/checks/compare_revision.py REVISION [--pairs 20]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # Last, so that each side imports its own revision's benchmarks.

from benchmarks.bench import MIXTRAL, ONE_GROUP, ROOT, Bench, faults

PHASES = ("forward", "dispatch", "backward", "sync", "commit")
Figures = dict[str, float]


def measure(bench: Bench, pair: int) -> Figures:
    """One short run of each job. Figures are seconds."""
    fault = faults({"step": 10, "rank": 3 * pair % 8, "action": "kill", "phase": PHASES[pair % len(PHASES)]})
    demo = bench.train("train.steps=13", fault, config=ROOT / "configs/demo.yaml", recipe="native")
    # A step that the rank had already voted for does not count.
    recovered = next(event["time"] for event in demo.events("step") if len(event["cpu_seconds"]) == 7)
    figures = {
        "step, the demo's 2 x 4 ranks": float(np.median(demo.step_seconds()[:7])),
        "stall after a kill, the same": recovered - demo.events("fault")[0]["time"],
    }
    for name, layout in (("2 replicas", "parallel={dp: 2, tp: 1}"), ("one expert group of 2", ONE_GROUP)):
        options = [*MIXTRAL, layout, bench.random_tokens, "train.steps=5", "train.global_batch=8"]
        figures[f"step, {name}"] = float(np.median(bench.train(*options, recipe="native").step_seconds()))
    return figures


def serve() -> None:
    """Runs with either side's code on its path, and measures once for each line that it reads.

    Each job starts its own fork server, whose module differs between revisions.
    """
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            print(json.dumps(measure(Bench(None, Path(folder), 1), int(line))), flush=True)


@contextlib.contextmanager
def side(tree: Path) -> Iterator[Callable[[int], Figures]]:
    variables = os.environ | {"PYTHONPATH": f"{tree}:{tree / 'scripts'}"}
    command = [sys.executable, "-P", __file__, "--serve"]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def ask(pair: int) -> Figures:
            print(pair, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        ask(0)  # A warm-up.
        yield ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--pairs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", args.revision])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with side(Path(folder)) as earlier, side(ROOT.resolve()) as current:
            runs: dict[object, list[Figures]] = {earlier: [], current: []}
            for pair in range(args.pairs):
                for ask in (earlier, current) if pair % 2 else (current, earlier):
                    runs[ask].append(ask(pair))
    for name in runs[earlier][0]:
        before, now = (np.array([figures[name] for figures in runs[ask]]) for ask in (earlier, current))
        logs = np.log(now / before)
        ratio = f"{np.exp(logs.mean()):.3f} +- {logs.std(ddof=1) / len(logs) ** 0.5:.3f}"
        print(f"{name}: {np.median(before):.3f} s before, {np.median(now):.3f} s now; ratio {ratio} (standard error)")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
