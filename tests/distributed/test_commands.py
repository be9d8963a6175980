"""The commands, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial

import psutil
import pytest
from harness import ROOT, Run, alive, command, configure, environment, fault, started, wait_for, words

from moe.cli import main

ENDLESS = ["train.steps=1000000", "train.schedule=constant", "train.lr=1e-4"]


def status(output, capsys):
    capsys.readouterr()
    assert main(["status", str(output), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def plan(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_train_shows_the_failure_and_knows_when_it_has_finished(tmp_path, capsys):
    arguments = words(output := tmp_path / "ré sumé [x]", faults=[fault(3, 3, phase="backward")])
    result = command("train", *arguments)
    assert result.returncode == 0, result.stderr
    for line in (
        "rank 3 failed: killed by SIGKILL",
        "2+1 ranks [0, 1] [2], taking 5+2",
        "after a stall of",
        "step 6: loss",
        "[x]",
    ):
        assert line in result.stdout
    assert "splitting 7 sequences over 2 replicas wastes 12.5%" in result.stderr
    run = Run(configure(output))
    run.assert_exact()
    assert not alive(run.pids().values())
    assert main(["train", *arguments]) == 0 and "already finished" in capsys.readouterr().out
    assert len(run.events("start")) == 1 and status(output, capsys) == {"running": False, "step": 6}


@pytest.mark.slow
def test_an_operator_drains_joins_and_stops(tmp_path, capsys):
    options = ENDLESS
    run = Run(configure(tmp_path, *options))
    with started("train", *words(tmp_path, *options)) as job:
        run.wait_for_steps()
        family = [job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))]
        listening = [c for pid in family for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
        assert listening and {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        assert main(["train", *words(tmp_path, *options)]) == 2
        assert main(["join", str(tmp_path), "1"]) == 2 and main(["drain", str(tmp_path), "4"]) == 2
        errors = capsys.readouterr().err
        assert "another job is using" in errors and "rank 1 is running" in errors and "no rank 4" in errors

        assert main(["drain", str(tmp_path), "1"]) == 0
        assert [slot["status"] for slot in status(tmp_path, capsys)["ranks"]] == ["member", "empty", "member", "member"]
        assert main(["join", str(tmp_path), "1"]) == 0
        wait_for(lambda: run.degrees() == [[2, 2], [1, 2], [2, 2]])
        assert main(["status", str(tmp_path)]) == 0 and "2+2 ranks" in capsys.readouterr().out

        job.terminate()
        assert job.wait(60) == 0, job.log()
    last = run.events("step")[-1]["step"]
    assert run.events("checkpoint")[-1]["step"] == last and not run.events("failure")
    assert not alive([*family, *run.pids().values()])
    run.assert_exact(steps=last)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_no_process_outlives_the_launcher(tmp_path, sent, code):
    run = Run(configure(tmp_path, *ENDLESS))
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background shell ignores it.
    with started("train", *words(tmp_path, *ENDLESS), start_new_session=True, preexec_fn=as_in_a_terminal) as job:
        run.wait_for_steps()
        family = [child.pid for child in psutil.Process(job.pid).children(recursive=True)]
        os.kill(run.pids()[0], signal.SIGSTOP)
        os.killpg(job.pid, sent)
        assert job.wait(30) == code and "Traceback" not in job.log()
        wait_for(lambda: not alive(family), 20)


def test_run_gives_a_script_the_environment_of_torchrun(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(int(os.environ['LOCAL_RANK'])))\n"
        "print(f'{dist.get_rank()}/{dist.get_world_size()} {total} {sys.argv[1:]}\\n', end='')\n"
    )
    result = command("run", "--nproc", 3, script, "--nproc", "x y")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"{rank}/3 3 ['--nproc', 'x y']" for rank in range(3)]


def test_plan_replans_for_failures_and_names_what_is_lost(capsys, tmp_path):
    healthy, damaged = plan(capsys), plan(capsys, "--failed", "3")
    assert (healthy["tp"], damaged["tp"]) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 1, 2], [4, 5, 6, 7]])
    assert (damaged["event"], damaged["batch"], damaged["lost"]) == ("layout", [7, 9], {})
    assert damaged["memory"]["0"] > healthy["memory"]["0"] == damaged["memory"]["4"]
    assert plan(capsys, "--failed", "3,7")["lost"]["layers.0.mlp.experts"] == [6, 7]

    (loads := tmp_path / "loads.json").write_text(json.dumps([counts := [9000] + [1000] * 7] * 2), "utf-8-sig")
    experts = plan(capsys, "parallel.dp=1", "--loads", loads)["experts"][0]
    tokens = [sum(counts[int(e)] * shares.get(str(rank), 0) for e, shares in experts.items()) for rank in range(4)]
    assert tokens == pytest.approx([4000] * 4)
    assert main(["plan", "--failed", "3,7"]) == 0 and "layers.0.mlp.experts: [6, 7]" in capsys.readouterr().out


def test_plan_warns_of_a_batch_that_splits_badly(capsys):
    assert main(["plan", "train.global_batch=28"]) == 0 and "warning" not in capsys.readouterr().err
    assert main(["plan", "train.global_batch=6"]) == 0
    assert "if a rank is lost, splitting 6 sequences over 2 replicas wastes 14.3%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    subprocess.run(["cp", "-r", "pyproject.toml", "README.md", "nonuniform", "moe", source], cwd=ROOT, check=True)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True, timeout=100)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    for package in ("moe", "nonuniform"):
        files = [{p.relative_to(top) for p in (top / package).rglob("*.py")} for top in (site, ROOT)]
        assert files[0] == files[1]
    small = ["train.steps=2", "parallel={dp: 1, tp: 2}", "train.global_batch=2"]
    result = command("train", *small, cwd=tmp_path, env=environment(PYTHONPATH=str(site)))
    assert result.returncode == 0 and (tmp_path / "runs/example/checkpoints/step-00000002").is_dir(), result.stderr


@pytest.mark.slow
def test_the_example_of_the_step_api_runs(tmp_path):
    example = (ROOT / "docs/step-api.md").read_text().split("```python\n")[1].partition("```")[0]
    (tmp_path / "train.py").write_text(example)
    result = command("run", "--nproc", 4, "train.py", cwd=tmp_path)
    assert result.returncode == 0 and "rank 1 failed" in result.stderr, result.stderr
    assert (tmp_path / "runs/own-loop/checkpoints/step-00000005").is_dir()


@pytest.mark.slow
def test_a_job_that_is_suspended_goes_on_with_all_its_ranks(tmp_path):
    options = [*ENDLESS, "resilience.heartbeat_seconds=2"]
    run = Run(configure(tmp_path, *options))
    with started("train", *words(tmp_path, *options)) as job:
        run.wait_for_steps()
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in family:
            process.suspend()
        time.sleep(8)  # Longer than a worker or an agent waits for the coordinator.
        for process in family:
            process.resume()
        run.wait_for_steps(30)
        assert not run.events("failure")
