"""The event log as a stream of typed events. Fields that some writers leave out have defaults."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError, WrapValidator, model_validator

from nonuniform.errors import InputError
from nonuniform.metrics.events import expand_layout

MAX_LINE_BYTES = 256 << 20
MAX_RANKS = 1 << 20

Amount = Annotated[float, Field(ge=0, lt=1e18)]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]


def _or_none(value: Any, validate: Callable[[Any], Any]) -> Any:
    """A script may have given a field of its own the same name, which does not make the step unreadable."""
    try:
        return validate(value)
    except ValidationError:
        return None


_OR_NONE = WrapValidator(_or_none)
Figure = Annotated[float | None, _OR_NONE]


class Event(BaseModel):
    event: str
    time: float = Field(ge=0, lt=1e11)


class Start(Event):
    event: Literal["start"] = "start"
    world: int = Field(default=0, ge=0, le=MAX_RANKS)


class End(Event):
    event: Literal["end"]
    status: str = "done"
    message: str | None = None


class Step(Event):
    event: Literal["step"]
    step: Count
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    tokens: Amount | None = None
    samples: Amount | None = None
    seconds: Amount | None = None
    split: dict[str, float] | None = None
    tokens_per_second: Figure = None
    mfu: Figure = None
    memory_gb: Figure = None
    aux_loss: Figure = None
    z_loss: Figure = None
    source_tokens: Annotated[dict[str, float] | None, _OR_NONE] = None
    ranks: Annotated[Count | None, _OR_NONE] = None
    """Of a compact event, whose `cpu_seconds` has only the busiest ranks."""
    cpu_seconds: Annotated[dict[str, float] | None, _OR_NONE] = None

    @property
    def live_ranks(self) -> int | None:
        return self.ranks or len(self.cpu_seconds or ()) or None

    @property
    def speed(self) -> float | None:
        """In its `unit` a second."""
        return self.tokens_per_second or (self.work / self.seconds if self.seconds else None)

    @property
    def unit(self) -> str:
        return "tokens" if self.tokens else "samples" if self.samples else "steps"

    @property
    def work(self) -> float:
        return self.tokens or self.samples or 1


class Validation(Event):
    event: Literal["validation"]
    step: Count
    loss: float | None = None


class _Degrees(BaseModel):
    dp: PositiveInt
    tp: PositiveInt
    pp: PositiveInt = 1


class _CompactLayout(BaseModel):
    degrees: _Degrees
    absent: list[int]
    batch_runs: list[tuple[Count, Count]]
    speeds: dict[int, float]


class Stage(BaseModel):
    ranks: list[int]
    layers: list[int]


class Loan(BaseModel):
    stage: int
    lender: int
    what: list[str]
    helpers: dict[int, float]
    stride: int = 1


class Layout(Event):
    event: Literal["layout"]
    step: Count = 0
    tp: list[list[int]]
    batch: list[int] | None = None
    speeds: dict[int, float] | None = None
    shards: dict[str, dict[int, int]] | None = None
    experts: list[dict[int, dict[int, float]]] | None = None
    stages: Annotated[list[list[Stage]] | None, _OR_NONE] = None
    pp: int = 1
    lent: list[Loan] = []
    pooled: list[int] = []
    team_size: int = 1

    @model_validator(mode="before")
    @classmethod
    def _expanded(cls, event: Any) -> Any:
        if not event.get("compact"):
            stages = event.get("stages")
            is_listed = isinstance(stages, list) and stages and isinstance(stages[0], list)
            return event | {"pp": len(stages[0]) if is_listed else 1}
        compact = _CompactLayout.model_validate(event)
        most_replicas = MAX_RANKS // (compact.degrees.tp * compact.degrees.pp)
        if not sum(count for count, _ in compact.batch_runs) == compact.degrees.dp <= most_replicas:
            raise ValueError("its sizes do not fit")
        # It lists the units of a few replicas only, and not the same ones each time, so they cannot be compared.
        left_out = {"shards": None, "experts": None, "stages": None, "pp": compact.degrees.pp}
        return expand_layout(event | compact.model_dump(mode="json")) | left_out

    @property
    def ranks(self) -> set[int]:
        return {rank for replica in self.tp for rank in replica}


class Load(Event):
    event: Literal["load"]
    step: Count
    tokens: list[list[Amount]] | None = None
    dispatched: dict[int, Amount] | None = None
    mean_dispatched: Amount | None = None
    """Of a compact event, whose `dispatched` has only the busiest ranks."""

    @property
    def expert_imbalance(self) -> float | None:
        """The busiest expert's tokens over the mean, in the most uneven layer."""
        return max(filter(None, map(_imbalance, self.tokens or [])), default=None)

    @property
    def rank_imbalance(self) -> float | None:
        if self.dispatched and self.mean_dispatched:
            return max(self.dispatched.values()) / self.mean_dispatched
        return _imbalance(list((self.dispatched or {}).values()))


def _imbalance(counts: list[float]) -> float | None:
    return max(counts) * len(counts) / sum(counts) if any(counts) else None


class Migration(Event):
    event: Literal["migration"]
    first_step: Count
    last_step: Count
    bytes: Amount = 0
    exposed_seconds: Amount = 0


class Rewind(Event):
    event: Literal["rollback", "resume"]
    step: Count


class RankEvent(Event):
    event: Literal["worker", "failure", "fault", "drain", "left"]
    rank: int
    step: Count | None = None
    host: str | None = None
    cause: str | None = None
    action: str | None = None
    phase: str | None = None


class Power(Event):
    event: Literal["power"]
    rank: int
    step: Count | None = None
    status: str
    factor: float
    message: str = ""


class Corruption(Event):
    event: Literal["corruption"]
    rank: int | None = None
    step: Count | None = None
    what: str = ""


class Skipped(Event):
    event: Literal["skipped"]
    step: Count
    first_sample: Count
    samples: Count


class Coordinator(Event):
    event: Literal["coordinator"]
    host: str | None = None
    epoch: Count | None = None


class Retired(Event):
    event: Literal["retired"]
    rank: int
    step: Count | None = None


class Note(Event):
    event: Literal["checkpoint", "warning"]
    step: Count | None = None
    message: str | None = None


_Routine = Start | End | Step | Validation | Layout | Load | Migration | Power | Note
_Trouble = Rewind | RankEvent | Corruption | Skipped | Coordinator | Retired
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[_Routine | _Trouble, Field(discriminator="event")])

# In a log without `start` events: what shows, after each of these, that the job was launched again.
_RELAUNCH = {"start": (), "step": ("resume",), "end": ("resume", "worker", "step")}


class Log:
    """Iterates over a run's events. Time never goes back, and every launch opens with a `Start`."""

    def __init__(self, run_dir: Path, wait: Callable[[], bool] | None = None) -> None:
        """To follow a live log, give `wait`. It is called at the file's end, and returns whether to read on."""
        self.file = run_dir / "events.jsonl"
        self._wait = wait
        self.unreadable = 0
        if not self.file.is_file():
            raise InputError(f"{self.file} does not exist. Give the folder that was a run's `output`.")

    def __iter__(self) -> Iterator[Event]:
        now, previous = 0.0, None  # the latest start, step or end
        for event in self._parse():
            if event.event == "coordinator" and previous in (None, "end"):
                continue  # It belongs to the launch that is about to start.
            if event.time < now:
                event.time = now
            now = event.time
            if event.event != "start" and (previous is None or event.event in _RELAUNCH[previous]):
                previous = "start"
                yield Start(time=now)
            if event.event in _RELAUNCH:
                previous = event.event
            yield event

    def _parse(self) -> Iterator[Event]:
        for line in self._lines():
            try:
                yield _EVENT.validate_json(line.removeprefix(b"\xef\xbb\xbf"))
            except ValidationError as error:
                # Neither an unknown kind of event nor a line still being written is damage.
                unknown = error.errors()[0]["type"] == "union_tag_invalid"
                self.unreadable += bool(line.endswith(b"\n") and line.strip() and not unknown)

    def _lines(self) -> Iterator[bytes]:
        position = 0
        while True:
            try:
                # Opened anew each time, since only then must a network file system show what other hosts wrote.
                with self.file.open("rb") as stream:
                    stream.seek(position)
                    while line := stream.readline(MAX_LINE_BYTES):
                        if self._wait is not None and not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                            break
                        position += len(line)
                        yield line
            except OSError as error:
                raise InputError(f"Cannot read {self.file} ({error.strerror}). Check its permissions.") from None
            if self._wait is None or not self._wait():
                return
