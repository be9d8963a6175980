"""The report as one HTML file."""

import uuid
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from moe.report.goodput import CAUSES
from moe.report.run import Run
from moe.report.template import TEMPLATE
from nonuniform.errors import InputError

MAX_CONFIG_CHARS = 100_000


def write_report(run_dir: Path) -> Path:
    """Write RUN_DIR/report.html from the log as it stands, and return its path."""
    page = _render(run_dir, Run(run_dir))
    target, draft = run_dir / "report.html", run_dir / f".report-{uuid.uuid4().hex}.partial"
    try:
        try:
            draft.write_bytes(page.encode(errors="replace"))
            draft.replace(target)  # a browser that reloads never sees half a page
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {target} ({error.strerror}). Copy events.jsonl to a writable folder and give that."
        ) from None
    return target


def _render(run_dir: Path, run: Run) -> str:
    from moe.report.charts import draw  # matplotlib is slow to import

    jinja = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else value,
    )
    jinja.filters.update(duration=_duration, percent="{:.1%}".format, date=_date)
    return jinja.from_string(TEMPLATE).render(
        name=run_dir.resolve().name,
        run=run,
        goodput=run.goodput,
        causes=CAUSES,
        charts=draw(run),
        changes=run.layouts.changes(),
        incidents=run.incidents.latest(),
        config=_config(run_dir / "config.yaml"),
    )


def _config(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(MAX_CONFIG_CHARS)
    except OSError:
        return ""


def _duration(seconds: float) -> str:
    for name, unit in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds:.2f} s"


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"
