"""scripts/test_gpu itself."""

import subprocess
import sys

import gpu_parts
import pytest
from gpu_parts import Budget, Part
from harness import ROOT, alive, environment

HANG = """
import os, threading
def wait_in_a_child(): threading.Event().wait()
if os.fork() == 0:
    print("child", os.getpid(), flush=True)
    wait_in_a_child()
os.wait()
"""


def test_a_hang_shows_its_stacks_and_hides_nothing(tmp_path, capsys):
    parts = [Part("one", ["-c", HANG]), Part("two", ["-c", "1 / 0"]), Part("three", ["-c", "print(' 5 ms')"])]
    assert not gpu_parts.run_parts(parts, Budget(total=45, least=20), "heading", tmp_path / "result")
    lines = [line.partition(" in ")[0] for line in (tmp_path / "result").read_text().splitlines()]
    assert lines == ["heading", "one: HUNG", "two: FAILED", "three: passed", "  5 ms"]
    printed = capsys.readouterr().err
    assert "in wait_in_a_child" in printed and not alive([int(printed.split()[1])])


def test_if_every_part_hangs_each_gets_its_turn_within_8_minutes():
    budget, spent = Budget(), 0
    for parts_after in reversed(range(len([*gpu_parts.PARTS, gpu_parts.ENGINE]))):
        seconds = budget.deadline(spent, parts_after)
        assert seconds >= budget.least
        spent += seconds + gpu_parts.DUMP_SECONDS
    assert spent < 470


def test_without_a_gpu_it_says_so(tmp_path):
    variables = environment(PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([ROOT / "scripts/test_gpu"], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "--rehearse" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_part_passes_a_rehearsal(tmp_path):
    arguments = [ROOT / "scripts/test_gpu", "--rehearse", "--output", tmp_path / "result"]
    done = subprocess.run(arguments, env=environment(PYTHON=sys.executable), capture_output=True, text=True)
    result = (tmp_path / "result").read_text()
    assert done.returncode == 0, result + done.stderr
    assert all(f"{part.name}: passed" in result for part in gpu_parts.PARTS)
    assert result.count("from the kill to the next commit") == 3 and "transformers" in result
