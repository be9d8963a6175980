"""A run folder that a release wrote opens in today's code. The release is taken from git, and run."""

import pytest
import torch
import transformers
from harness import command, environment, fault, train, unpack_release, words
from test_huggingface import loss_of

from moe.data import Samples

RELEASES = ["76f2ea6"]
OPTIONS = ["train.schedule=constant", "router.bias_update_rate=0", "parallel.shard_optimizer=true"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.slow
def test_its_run_reports_exports_and_resumes(fork_server, tmp_path, release):
    unpack_release(release, tmp_path)
    folder, faults = tmp_path / "run", [fault(2, 1)]
    arguments = words(folder, *OPTIONS, "train.steps=3", faults=faults)
    written = command("train", *arguments, cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path)))
    assert written.returncode == 0, written.stderr

    assert command("report", folder).returncode == 0
    assert "killed by SIGKILL" in (folder / "report.html").read_text(encoding="utf-8")
    assert command("export", folder, tmp_path / "export").returncode == 0

    run = train(fork_server, folder, *OPTIONS, "parallel.tp=3", faults=faults)
    assert [event["step"] for event in run.events("resume")] == [3]
    assert len(run.events("backend")) == 1  # The release logged none, so it really was the release.
    run.assert_exact()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", experts_implementation="eager")
    batch = torch.from_numpy(Samples(run.setup.tokens, 10, shuffle=True, seed=0).batch(range(21, 28)))
    assert loss_of(model, batch).item() == pytest.approx(run.events("step")[3]["loss"], rel=1e-5)
