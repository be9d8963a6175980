"""The run report, on logs whose goodput can be worked out by hand."""

import base64
import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from harness import fault, train

from moe.report import write_report, write_tensorboard
from moe.report.run import Run
from moe.report.series import MAX_BUCKETS, Series
from nonuniform.errors import InputError

ORIGIN = 1_800_000_000
WHOLE, DAMAGED = [[0, 1], [2, 3]], [[0, 1], [2]]


class Script:
    """Writes a log of four ranks. A healthy step takes 1 s for 100 tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events: list[dict] = []
        self.time = 0.0
        self.step = 0

    def log(self, event: str, after: float = 0, **fields) -> "Script":
        self.time += after
        self.events.append({"event": event, "time": ORIGIN + self.time, **fields})
        if event in ("rollback", "resume"):
            self.step = fields["step"]
        return self

    def launch(self, after: float = 0, tp: list[list[int]] = WHOLE) -> "Script":
        ranks = [rank for replica in tp for rank in replica]
        self.step = 0
        self.log("start", after, world=len(ranks), dp=len(tp), tp=len(tp[0]))
        for rank in ranks:
            self.log("worker", rank=rank, pid=100 + rank, host="here")
        return self.layout(tp)

    def layout(self, tp: list[list[int]], **fields) -> "Script":
        return self.log("layout", step=self.step + 1, tp=tp, **fields)

    def steps(self, count: int, seconds: float = 1, **fields) -> "Script":
        for _ in range(count):
            self.step += 1
            usual = {"step": self.step, "loss": 10 / self.step, "tokens": 100, "seconds": seconds}
            self.log("step", seconds, **usual | fields)
        return self

    def lose_rank_3(self, after: float = 0, **layout) -> "Script":
        return self.log("failure", after, rank=3, step=self.step + 1, cause="killed").layout(DAMAGED, **layout)

    def save(self, tail: str = "") -> Path:
        (self.folder / "events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in self.events) + tail)
        return self.folder

    def run(self) -> Run:
        return Run(self.save())

    def check(self, useful: float, **lost: float) -> None:
        goodput = self.run().goodput
        assert {cause: seconds for cause, seconds in goodput.lost.items() if seconds > 1e-4} == pytest.approx(lost)
        assert (goodput.useful, goodput.wall) == pytest.approx((useful, self.time))
        assert goodput.fraction == pytest.approx(useful / (useful + sum(lost.values())))


class Page(HTMLParser):
    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self.file = write_report(run_dir)
        self.tags: list[tuple[str, dict]] = []
        self.raw = ""
        self.feed(self.file.read_text("utf-8"))
        self.text = " ".join(self.raw.split())
        self.pictures = [
            base64.b64decode(attrs["src"].removeprefix("data:image/svg+xml;base64,"), validate=True).decode()
            for tag, attrs in self.tags
            if tag == "img"
        ]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.raw += " "

    def handle_data(self, data):
        self.raw += data


@pytest.fixture
def script(tmp_path) -> Script:
    return Script(tmp_path)


# Goodput


def test_a_healthy_run_loses_only_its_start_and_end(script):
    script.launch().steps(1, 5).steps(9).log("end", 1, status="done")
    script.check(10, startup=5)


def test_a_failure_costs_a_stall_and_slower_steps(script):
    script.launch().steps(10).lose_rank_3(0.5).steps(1, 2.5).steps(8, 1.25)
    script.log("worker", rank=3, pid=7, host="here").steps(4, 1.25).layout(WHOLE).steps(1, 1.5).steps(6)
    script.check(30, recovery=2 + 0.5, degraded=12 * 0.25)


def test_an_elastic_batch_is_as_fast_but_does_less(script):
    script.launch().steps(10).lose_rank_3().steps(1).steps(8, tokens=75)
    script.check(17, degraded=2)


def test_a_rollback_costs_the_steps_since_the_checkpoint(script):
    script.launch().steps(10).lose_rank_3(1).log("rollback", 2, step=6).steps(1).steps(9, 2)
    script.check(16, redone=4, recovery=3, degraded=9)
    assert script.run().loss.points()[0].tolist() == list(range(1, 17))


def test_wrong_numbers_are_listed_and_their_repeats_are_stalls(script):
    script.log("coordinator", pid=1, host="here", epoch=1).launch().steps(5)
    script.log("skipped", 2, step=5, first_sample=40, samples=8).steps(2)
    script.log("corruption", 1, rank=None, step=8, what="copies differ").log("rollback", step=7).steps(2)
    script.log("broken", reason="a link").log("spare", host="there").log("retired", rank=3, step=10)
    run = Run(script.log("coordinator", 4, pid=2, host="there", epoch=2).steps(2).log("end").save())
    listed = [incident.kind for incident in run.incidents.latest()][1:-1]
    assert listed == ["skipped", "corruption", "rollback", "retired", "coordinator"]
    assert run.goodput.lost["recovery"] == pytest.approx(7) and not run.unreadable and len(run.launches) == 1
    assert "positions 40 to 47" in write_report(script.folder).read_text()


def test_a_step_can_be_undone_twice(script):
    script.launch().steps(10).log("rollback", step=6).steps(3).log("rollback", step=4).steps(8)
    script.check(12, redone=4 + 5)


def test_a_killed_job_is_down_from_its_last_event_to_the_next_launch(script):
    script.launch().steps(10).launch(60).log("resume", 3, step=8).steps(12)
    script.check(20, downtime=60, startup=3, redone=2)


def test_a_relaunch_without_a_checkpoint_redoes_everything(script):
    script.launch().steps(5).lose_rank_3().log("end", 2, status="error").launch(30).steps(10)
    script.check(10, redone=5, recovery=2, downtime=30)


def test_a_relaunch_at_another_size_has_its_own_healthy_pace(script):
    script.launch().steps(10).log("end", status="stopped")
    script.launch(5, [[0, 1]]).log("resume", step=10).steps(10, 2)
    script.check(30, downtime=5)


@pytest.mark.parametrize("logged_first", [False, True])
def test_exposed_migration_is_not_taken_for_the_healthy_pace(script, logged_first):
    move = {"first_step": 11, "last_step": 12, "bytes": 1000, "exposed_seconds": 1.0}
    script.launch().steps(10).steps(1, 1.5)
    if logged_first:
        script.log("migration", **move).steps(1, 1.5)
    else:
        script.steps(1, 1.5).log("migration", **move)
    script.steps(8).check(20, migration=1)


def test_migration_inside_a_stall_is_counted_once(script):
    script.launch().steps(10).lose_rank_3().steps(1, 4)
    script.log("migration", first_step=11, last_step=11, bytes=1000, exposed_seconds=2)
    script.check(11, migration=2, recovery=1)


def test_a_slow_rank_makes_the_job_degraded(script):
    script.launch().steps(10).log("fault", index=0, rank=1, action="slow", step=11).steps(2, 3)
    script.layout(WHOLE, speeds={0: 1, 1: 0.5, 2: 1, 3: 1}).steps(4, 1.5)
    script.check(16, degraded=6)


def test_survivors_that_inherit_a_dead_ranks_cpu_earn_no_more_than_their_time(script):
    script.launch().steps(10).lose_rank_3().steps(1).steps(10, 0.5)
    script.check(16)


def test_without_a_healthy_step_the_pace_is_estimated(script):
    script.launch().lose_rank_3().steps(10, 2)
    script.check(15, startup=0.5, degraded=4.5)
    assert "pace is an estimate" in Page(script.save()).text


def test_a_log_with_only_the_required_events_is_enough(script):
    bare = {"loss": None, "tokens": None}
    for rank in range(4):
        script.log("worker", rank=rank, pid=1, host="here")
    script.steps(1, 3, **bare).steps(9, **bare).log("failure", rank=3, step=11, cause="killed")
    script.steps(3, 2, **bare).log("resume", 20, step=12).steps(1, **bare)
    script.check(13, startup=2, recovery=1, degraded=2, downtime=20, redone=1)
    assert "steps a second" in Page(script.save()).pictures[0]


# The timeline and layouts


def test_the_timeline_follows_each_rank(script):
    script.launch().steps(1, 2).steps(3).lose_rank_3().steps(2).log("worker", rank=3, pid=7, host="here")
    script.steps(2).layout(WHOLE).steps(1).log("drain", rank=0, step=9).steps(2).log("left", rank=0, step=11)
    spans = script.layout([[1], [2, 3]]).steps(2).run().timeline.spans()
    seen = {rank: [(state, end - ORIGIN) for _, end, state in spans[rank]] for rank in spans}
    assert seen[1] == seen[2] == [("starting", 2), ("training", 14)]
    assert seen[3] == [("starting", 2), ("training", 5), ("failed", 7), ("starting", 10), ("training", 14)]
    assert seen[0] == [("starting", 2), ("training", 11), ("draining", 12), ("out", 14)]


def test_a_change_shows_shards_and_experts_before_and_after(script):
    def holdings(heads, experts):
        shards = {"layers.0.heads": heads, "layers.1.heads": heads}
        return {"shards": shards, "experts": [{expert: {rank: 1.0} for expert, rank in enumerate(experts)}]}

    script.log("start", world=4).layout(WHOLE, batch=[3, 3], **holdings({0: 2, 1: 2, 2: 2, 3: 2}, [0, 1, 2, 3]))
    script.steps(4).lose_rank_3(batch=[4, 2], **holdings({0: 2, 1: 2, 2: 4}, [0, 1, 2, 2]))
    _, change = script.run().layouts.changes()
    assert change.title == "Step 5: 2+2 → 2+1 ranks, rank 3 out"
    assert dict(zip(change.columns, change.rows[2], strict=True)) == {
        "Replica": ("1", "1"),
        "Replica's batch": ("3", "2"),
        "heads": ("4", "8"),
        "Experts": ("1", "2"),
        "Expert ids, MoE layer 0": ("2", "2,3"),
    }
    assert {after for _, after in change.rows[3]} == {"none"}


# The page


def test_the_page_shows_stages_loans_and_the_bubble(script):
    def stages(*ranks):
        return [{"ranks": [rank], "chunks": [stage], "layers": [3 * stage, 3 * stage + 1]} for stage, rank in ranks]

    whole = [stages((0, 0), (1, 1)), stages((0, 2), (1, 3))]
    lent = [{"stage": 1, "lender": 0, "what": ["dense", "experts"], "share": 0.25, "helpers": {"1": 0.25}}]
    split = {"compute": 0.7, "bubble": 0.3}
    script.launch().layout(WHOLE, stages=whole).steps(3, split=split).layout(WHOLE, stages=whole, lent=lent).steps(3)
    change, page = script.run().layouts.changes()[-1], Page(script.folder)
    cells = dict(zip(change.columns, change.rows[3], strict=True))
    assert (cells["Stage"], cells["Layers"]) == (("1", "1"), ("3,4", "3,4")) and "loans changed" in change.title
    assert "Stage 1 of replica 0 lends MLP and expert tokens: 25.0% to replica 1." in page.text
    assert script.run().split["bubble"].points()[1].tolist() == [0.3] * 3
    assert any("bubble" in picture for picture in page.pictures)


def test_the_page_has_every_part_and_keeps_text_as_text(script):
    markup = '</pre></td><script>alert("größe")</script><a href=x> {{ 7*7 }} $\\x$'
    script.launch().steps(8, split={"compute": 0.7, markup: 0.3}).log("validation", step=8, loss=2.0)
    script.log("load", step=8, tokens=[[30, 10], [20, 20]], dispatched={0: 10, 1: 10, 2: 10, 3: 50})
    script.log("failure", rank=3, step=9, cause=markup).layout(DAMAGED, shards={markup: {0: 1}}).steps(1, 2)
    script.log("warning", message=markup).log("worker", rank=3, host=markup).log("end", status=markup)
    (script.folder / "config.yaml").write_text(f"output: {markup}", "utf-8")
    page = Page(script.save())
    assert page.file == script.folder / "report.html"
    assert "Goodput 90.0%" in page.text and "Recovery stalls 1.00 s 10.0%" in page.text
    assert page.text.count(markup) == 7
    assert not [tag for tag, attrs in page.tags if tag in ("script", "link", "a") or "href" in attrs]
    progress, timeline, load, split = page.pictures
    assert "failure" in progress and "validation" in progress and "rank 3" in timeline
    assert "step 8" in load and "communication" in split
    run = script.run()
    assert (run.expert_imbalance.points()[1, 0], run.rank_imbalance.points()[1, 0]) == (1.5, 2.5)


def test_a_line_still_being_written_and_unknown_events_are_no_damage(script):
    script.launch().steps(3).log("weather", watts=700)
    page = Page(script.save('\n{"event": "step", "time": 18000'))
    assert "Steps 3" in page.text and "still going" in page.text and "Unreadable" not in page.text


def test_damaged_lines_are_counted_and_left_out(script):
    script.launch().steps(2).steps(1, loss=float("nan")).steps(1, loss=float("inf"))
    script.log("step", step="x").log("step", step=9, time=None).log("layout", tp=3)
    page = Page(script.save("[1]\n\0\0\0\n" + "[" * 100_000 + "\n"))
    assert "left out: 6." in page.text and "Steps 4" in page.text and "Goodput 100.0%" in page.text


def test_a_clock_that_goes_back_makes_no_negative_time(script):
    run = script.launch().steps(5).log("checkpoint", -3, step=5).steps(5).run()
    assert run.goodput.wall == 7 and all(stretch.seconds >= 0 for stretch in run.checkpoints.stretches)


@pytest.mark.parametrize("launched", [False, True])
def test_a_run_without_steps_says_so(script, launched):
    if launched:
        script.launch().log("end", 2, status="error", message="out of memory")
    text = Page(script.save()).text
    assert "No step has committed" in text and ("error: out of memory" in text) == launched


def test_a_folder_without_a_log_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"events\.jsonl does not exist"):
        write_report(tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_report_is_refused(script):
    (script.save() / "report.html").mkdir()
    with pytest.raises(InputError, match=r"Cannot write .*report\.html"):
        write_report(script.folder)
    assert sorted(path.name for path in script.folder.iterdir()) == ["events.jsonl", "report.html"]


def test_a_long_run_gives_a_small_page(script):
    script.launch()
    for _ in range(300):
        script.steps(60, 100).log("checkpoint", step=script.step).lose_rank_3().steps(1, 150).layout(WHOLE)
    page = Page(script.steps(1, 100).save())
    assert "Steps 18,301" in page.text and "Failures 300" in page.text and "Goodput 99.2%" in page.text
    assert "among 601 layouts" in page.text and "among 601 events" in page.text
    assert page.file.stat().st_size < 1_000_000


def test_thinning_keeps_the_mean_and_a_single_spike():
    series = Series()
    for x in range(64_000):
        series.add(x, 1001 if x == 12_345 else 1)
    x, mean, low, high = series.points()
    assert len(x) == MAX_BUCKETS and mean.mean() == pytest.approx(1 + 1000 / 64_000)
    assert (low.min(), high.max()) == (1, 1001) and abs(x[high.argmax()] - 12_345) < 64


# TensorBoard


def test_tensorboard_reads_each_step_once(script):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_tensorboard(script.launch().steps(4, loss=9.0).save())
    script.log("rollback", step=2).steps(3, loss=2.0).steps(1, loss=None).log("validation", step=6, loss=1.5)
    board = reader.EventAccumulator(str(write_tensorboard(script.save()))).Reload()
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == [
        (1, 9),
        (2, 9),
        (3, 2),
        (4, 2),
        (5, 2),
    ]
    assert [(each.wall_time, each.value) for each in board.Scalars("validation/loss")] == [(ORIGIN + 8, 1.5)]
    assert board.Scalars("speed/tokens_per_second")[-1].value == 100


def test_without_tensorboard_the_error_says_what_to_install(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        write_tensorboard(script.save())


@pytest.mark.slow
def test_the_report_of_a_real_failure_and_rejoin(fork_server, tmp_path):
    midway = []

    def report_while_running(event):
        if event["event"] == "failure":
            midway.append(write_report(tmp_path).read_text(encoding="utf-8"))

    faults = [fault(4, 3, phase="backward"), fault(6, 3, "rejoin")]
    options = ["train.steps=50", "power={boost: true, dry_run: true}"]
    events = train(fork_server, tmp_path, *options, faults=faults, on_event=report_while_running).events()
    assert "still going" in midway[0]

    run, html = Run(tmp_path), write_report(tmp_path).read_text(encoding="utf-8")
    assert run.unreadable == 0 and run.step == 50 and len(run.failures) == 1
    goodput = run.goodput
    assert goodput.wall == pytest.approx(events[-1]["time"] - events[0]["time"])
    assert goodput.useful + sum(goodput.lost.values()) == pytest.approx(goodput.wall)
    assert goodput.lost["recovery"] > 0 == goodput.lost["redone"]
    states = [state for *_, state in run.timeline.spans()[3]]
    assert states == ["starting", "training", "failed", "starting", "training"]
    lost, back = (change for change in run.layouts.changes() if change.regrouped)
    assert dict(zip(lost.columns, lost.rows[2], strict=True))["Query heads"] == ("4", "8")
    assert sum("xperts" in column for column in lost.columns) == 1 and "Speed" not in lost.columns
    assert "rank 3 in" in back.title and "x power, dry run" in html
