"""docs/tutorial-documents.md, run as it is written."""

import re
import shlex
import subprocess
import sys

import pytest
from harness import COMMAND, ROOT, environment

from nonuniform.metrics.events import read_events

PROGRAMS = {"python": [sys.executable], "nonuniform": COMMAND}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_documents_become_a_model_that_answers_and_stops(tmp_path):
    page = (ROOT / "docs/tutorial-documents.md").read_text()
    for before, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "sh":
            (tmp_path / re.search(r"Save this as `(.+?)`", before)[1]).write_text(block)
            continue
        program, *arguments = shlex.split(block)
        options = {"cwd": tmp_path, "env": environment(), "capture_output": True, "text": True, "timeout": 240}
        result = subprocess.run([*PROGRAMS[program], *arguments], **options)
        assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == re.search(r"It prints `(.+?)`", page)[1]
    for run, killed in (("base", 0), ("chat", 2)):
        assert [event["rank"] for event in read_events(tmp_path / "runs" / run, "failure")] == [killed]
    steps = read_events(tmp_path / "runs/base", "step")
    assert all(event["source_tokens"].keys() == {"prose/", "facts.parquet"} for event in steps)
