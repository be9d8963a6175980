"""Whatever its disk does, the event log neither blocks its writer nor loses a line."""

import errno
import os
import subprocess
import sys
import threading
import time

import pytest
from harness import environment, wait_for

from nonuniform.metrics import appender
from nonuniform.metrics.events import EVENTS, EventLog, read_events

pytestmark = pytest.mark.timeout(60)


class Disk:
    """Stands in for `os` under the log."""

    close = staticmethod(os.close)

    def __init__(self):
        self.answering, self.room, self.delay, self.refusals = threading.Event(), None, 0, 0
        self.answering.set()

    def write(self, descriptor, data):
        self.answering.wait()
        time.sleep(self.delay)
        if self.room == 0:
            self.refusals += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = os.write(descriptor, data[: self.room])
        self.room = self.room and self.room - written
        return written


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(appender, "os", made := Disk())
    yield made
    made.answering.set()


@pytest.fixture
def log(tmp_path, disk):
    opened = EventLog(lambda event: None)
    opened.open(tmp_path)
    return opened


def emit(log, numbers):
    for number in numbers:
        log.emit("step", step=number)


def steps(folder):
    return [event["step"] for event in read_events(folder, "step")]


def test_on_a_healthy_disk_a_line_outlives_a_kill_right_after_it(tmp_path):
    script = (
        "import os, pathlib, sys; from nonuniform.metrics import appender, events; appender.WAIT_SECONDS = 30;"
        "log = events.EventLog(id); log.open(pathlib.Path(sys.argv[1])); log.emit('step', step=1);"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], env=environment(), timeout=50).returncode == -9
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize(("torn", "kept"), [('{"event": "step", "st', []), ('{"event": "step", "step": 2}', [2])])
def test_a_successor_appends_after_a_torn_line(tmp_path, torn, kept):
    (tmp_path / EVENTS).write_text('{"event": "step", "step": 1}\n' + torn)
    log = EventLog(lambda event: None)
    emit(log, [3])
    log.open(tmp_path)
    emit(log, [4])
    assert log.has_earlier_steps()
    log.close()
    assert steps(tmp_path) == [1, *kept, 3, 4]


def test_the_lines_follow_a_stall(tmp_path, disk, log):
    disk.answering.clear()
    emit(log, range(1000))
    assert steps(tmp_path) == [] and log.has_earlier_steps()
    disk.answering.set()
    wait_for(lambda: steps(tmp_path) == list(range(1000)))
    log.close()


def test_a_line_that_a_full_disk_cut_is_completed(tmp_path, disk, log, capsys):
    disk.room = 100
    emit(log, range(50))
    wait_for(lambda: disk.refusals > 1)
    assert (tmp_path / EVENTS).stat().st_size == 100
    disk.room = None
    log.close()
    assert steps(tmp_path) == list(range(50)) and len((tmp_path / EVENTS).read_text().splitlines()) == 50
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_disk_that_is_always_slow_is_not_waited_for(tmp_path, disk, log, monkeypatch):
    monkeypatch.setattr(appender, "WAIT_SECONDS", 600)
    disk.delay = 2 * appender.SLOW_SECONDS
    emit(log, range(appender.SLOW_WRITES))
    assert len(steps(tmp_path)) == appender.SLOW_WRITES
    disk.answering.clear()
    emit(log, [appender.SLOW_WRITES])
    disk.answering.set()
    log.close()
    assert steps(tmp_path) == list(range(appender.SLOW_WRITES + 1))


def test_lines_beyond_the_memory_are_counted(tmp_path, disk, log, monkeypatch):
    monkeypatch.setattr(appender, "MOST_WAITING_BYTES", 1000)
    disk.answering.clear()
    emit(log, range(100))
    disk.answering.set()
    monkeypatch.setattr(appender, "MOST_WAITING_BYTES", 10**6)
    emit(log, [100])
    log.close()
    *kept, gap, last = read_events(tmp_path)
    assert [event["step"] for event in kept] == list(range(len(kept))) and last["step"] == 100
    assert gap["message"].startswith(f"{100 - len(kept)} events are missing")


def test_closing_gives_up_on_a_disk_that_never_answers(disk, log, monkeypatch, capsys):
    monkeypatch.setattr(appender, "CLOSE_SECONDS", 0.05)
    disk.answering.clear()
    emit(log, range(3))
    log.close()
    assert "gave up on the last 3 lines" in capsys.readouterr().err
