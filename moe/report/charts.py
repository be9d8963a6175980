"""The page's pictures. No text from the log reaches them, only numbers."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from moe.report.run import Run
from moe.report.series import Series
from moe.report.timeline import Span

MAX_RANKS = 32
RESOLUTION = 1000  # marks nearer than this share of an axis are drawn as one
BLUE, GREEN, AMBER, RED, PURPLE, GREY = "#2563a8", "#7fbf9b", "#e8a838", "#cf3f3f", "#8e6bbf", "#b4bcc6"
# A state that is rarer and worse comes later, and is drawn on top.
STATES = {
    "training": GREEN,
    "starting or ending": GREY,
    "degraded or slow": AMBER,
    "draining": BLUE,
    "out": "#4a5260",
    "failed": RED,
    "recovering": PURPLE,
}
ALIASES = {
    "healthy": "training",
    "startup": "starting or ending",
    "starting": "starting or ending",
    "degraded": "degraded or slow",
    "slow": "degraded or slow",
    "recovery": "recovering",
    "downtime": "out",
}
STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def draw(run: Run) -> dict[str, str]:
    """{name: data URL} for each picture that the log has numbers for."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figures = {
            "progress": _progress(run),
            "timeline": _timeline(run),
            "load": _load(run),
            "split": _split(run),
        }
        return {name: _data_url(figure) for name, figure in figures.items() if figure}


class Clock:
    """Time since the first launch, in a unit that suits the run's length."""

    def __init__(self, run: Run) -> None:
        units = [("days", 86_400), ("hours", 3600), ("minutes", 60)]
        self.name, self.unit = next((each for each in units if run.goodput.wall > 5 * each[1]), ("seconds", 1))
        self.origin, *self.relaunches = run.launches
        self.length = (run.goodput.wall or 1) / self.unit

    def __call__(self, times: Sequence[float] | np.ndarray) -> np.ndarray:
        return (np.asarray(times, float) - self.origin) / self.unit

    def points(self, series: Series) -> np.ndarray:
        """The series on this clock, with a gap at each relaunch."""
        points = series.points()
        points = np.insert(points, np.searchsorted(points[0], self.relaunches), np.nan, axis=1)
        points[0] = self(points[0])
        return points

    def label(self, axes: Axes) -> None:
        axes.set(xlabel=f"{self.name} since the first launch", xlim=(0, self.length))


def _progress(run: Run) -> Figure | None:
    if run.last_step is None:
        return None
    figure, clock = Figure((11, 2.9)), Clock(run)
    loss, speed = figure.subplots(1, 2)
    _curve(loss, run.loss.points(), BLUE, "training")
    _curve(loss, run.validation.points(), AMBER, "validation")
    _mark_failures(loss, np.array([step for _, step in run.failures]))
    _by_step(loss, "Loss" if run.loss else "Loss (not logged)")

    _curve(speed, clock.points(run.throughput), BLUE, None)
    _mark_failures(speed, clock([time for time, _ in run.failures]))
    speed.set(title=f"Throughput, {run.last_step.unit} a second", ylim=(0, None))
    speed.yaxis.set_major_formatter(EngFormatter(sep=""))
    clock.label(speed)
    return figure


def _timeline(run: Run) -> Figure | None:
    if not run.goodput.wall:
        return None
    ranks = run.timeline.spans()
    eventful = sorted(ranks, key=lambda rank: -len(ranks[rank]))[:MAX_RANKS]
    rows: dict[str, list[Span]] = {"job": [(each.begin, each.end, each.state) for each in run.checkpoints.stretches]}
    rows |= {f"rank {rank}": ranks[rank] for rank in sorted(eventful)}
    figure, clock = Figure((11, 1.0 + 0.2 * len(rows))), Clock(run)
    axes = figure.subplots()
    seen: set[str] = set()
    for row, spans in enumerate(rows.values()):
        bars: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for begin, end, state in spans:
            begin, end = clock([begin, end])
            _extend(bars[ALIASES.get(state, state)], begin, end, clock.length / RESOLUTION)
        for state in filter(bars.__contains__, STATES):
            axes.broken_barh(bars[state], (row - 0.4, 0.8), facecolor=STATES[state])
        seen |= bars.keys()
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    if len(ranks) > MAX_RANKS:
        axes.set_title(f"The {MAX_RANKS} of {len(ranks):,} ranks that changed state most often")
    clock.label(axes)
    keys = [Patch(color=colour, label=state) for state, colour in STATES.items() if state in seen]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys))
    return figure


def _extend(bars: list[tuple[float, float]], begin: float, end: float, least: float) -> None:
    """Add a (start, width) bar that is wide enough to see, joining it to the last if they touch."""
    end = max(end, begin + least)
    if bars and begin <= sum(bars[-1]):
        begin = bars.pop()[0]
    bars.append((begin, end - begin))


def _load(run: Run) -> Figure | None:
    if run.last_load is None:
        return None
    figure = Figure((11, 2.6))
    latest, history = figure.subplots(1, 2)
    layers = run.last_load.tokens or []
    shares = np.full((len(layers), max(map(len, layers), default=0)), np.nan)
    for row, tokens in zip(shares, layers, strict=True):
        row[: len(tokens)] = np.array(tokens) * len(tokens) / (sum(tokens) or 1)
    if shares.size:
        image = latest.imshow(shares, "RdBu_r", aspect="auto", interpolation="none", vmin=0, vmax=2)
        figure.colorbar(image, extend="max", pad=0.02)
    latest.set(title=f"Tokens over the mean, step {run.last_load.step:,}", xlabel="expert", ylabel="MoE layer")
    for axis in (latest.xaxis, latest.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    _curve(history, run.expert_imbalance.points(), BLUE, "expert, in the most uneven layer")
    _curve(history, run.rank_imbalance.points(), AMBER, "rank")
    history.axhline(1, color=GREY, linewidth=0.8)
    _by_step(history, "The busiest over the mean")
    return figure


def _split(run: Run) -> Figure | None:
    if not any(run.split.values()):
        return None
    figure, clock = Figure((11, 2.3)), Clock(run)
    axes = figure.subplots()
    for (part, series), colour in zip(run.split.items(), (BLUE, AMBER, GREEN, PURPLE, GREY), strict=True):
        if series:
            _curve(axes, clock.points(series), colour, part)
    axes.set(ylabel="seconds a step", ylim=(0, None))
    clock.label(axes)
    figure.legend(loc="outside upper right", ncols=len(run.split))
    return figure


def _curve(axes: Axes, points: np.ndarray, colour: str, label: str | None) -> None:
    x, mean, low, high = points
    if len(x):
        axes.plot(x, mean, color=colour, linewidth=1.2, marker="." if len(x) < 30 else None, label=label)
    if (low < high).any():
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)


def _mark_failures(axes: Axes, places: np.ndarray) -> None:
    if len(places):
        _, apart = np.unique(np.round(places / (places.max() or 1) * RESOLUTION), return_index=True)
        # Hundreds of full lines would hide the curve.
        height = 1 if len(apart) <= 30 else 0.05
        axes.vlines(places[apart], 0, height, RED, transform=axes.get_xaxis_transform(), lw=0.9, label="failure")


def _by_step(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="best")


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
