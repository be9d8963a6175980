"""The failure policy: what each way to fail means for the rank and for the job. docs/operations.md has it as a table.

One rank is at fault: evict it. The fault follows the work to other ranks: it is a bug or bad data, so save and stop.
A newcomer never harms the job. A job that ends while its committed state is whole saves that first.
"""

import re
import signal
from dataclasses import dataclass, field
from enum import Enum, auto

MOST_DEVICE_ERRORS = 2
"""So many errors of a rank's device retire the rank: it gets no more replacements."""
MOST_CORRUPTIONS = 2
"""So many findings of wrong numbers evict a worker."""
BREAKS_BEFORE_PROBE, MOST_BREAKS = 2, 6
"""So many generations that break with no rank lost and no step committed have the links probed, and end the job."""
_FAILURES_BEFORE_SAVE, _MOST_FAILURES = 2, 3
"""So many attempts at one step that fail on the same samples have the committed state saved, and end the job."""


class Failure(Enum):
    LOST = auto()
    """Its host or its links are gone, or it is frozen."""
    UNFIT = auto()
    """It could not start, or has asked to be evicted."""
    KILLED = auto()
    """A signal has ended it."""
    STUCK = auto()
    """It lives, but makes no progress."""
    HARDWARE = auto()
    """Its device has an error that no program can cause."""
    DEVICE = auto()
    """Any other error of CUDA, cuBLAS or cuDNN."""
    NCCL = auto()
    """An error of NCCL that has reached the worker's program."""
    MEMORY = auto()
    """It has run out of memory. Unless parking its replica or an end to lending can help, this is an `ERROR`."""
    ERROR = auto()
    """Any other exception, or a non-zero exit. The job saves and stops, unless the rank is a newcomer."""


OF_THE_DEVICE = {Failure.HARDWARE, Failure.DEVICE, Failure.NCCL}
"""These evict the worker, and count towards retiring the rank."""
NEVER_JUNK = {Failure.HARDWARE, Failure.DEVICE}
"""A peer's abort excuses any other exception. After one of these, the process cannot use its device again."""
MAY_FOLLOW_THE_WORK = {Failure.KILLED, Failure.STUCK, Failure.DEVICE, Failure.NCCL}

# Libraries raise these as RuntimeError and as classes of their own, so the words decide. The first match counts.
_WORDS = {
    Failure.MEMORY: (
        r"(CUDA|Cuda|CUDA error:|\[CUDA\]:) out of memory|_ALLOC_FAILED|DefaultCPUAllocator: can't allocate"
    ),
    Failure.HARDWARE: r"uncorrectable (ECC|NVLink) error|CUDA error: (GPU is lost|.* hardware error)",
    Failure.DEVICE: (
        r"\bCUDA (driver |runtime )?(error|Error|failure)\b|Triton Error \[CUDA\]|\bCUDA_ERROR_[A-Z]|\bcudaError[A-Z]"
        r"|\bCU(BLAS|DNN|SOLVER|SPARSE)_STATUS_[A-Z]|\bcu(BLAS|DNN) (error|Error)\b|ncclUnhandledCudaError"
    ),
    Failure.NCCL: r"\bNCCL (error|Error|communicator was aborted)|\bnccl(System|Internal|Remote)Error",
}
_CLASSES = {
    "OutOfMemoryError": Failure.MEMORY,
    "MemoryError": Failure.MEMORY,
    "AcceleratorError": Failure.DEVICE,
    "CudaError": Failure.DEVICE,
    "NCCLError": Failure.NCCL,
}


def classify(error: BaseException) -> Failure:
    """What an exception means, by itself or by those that caused it."""
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) is not None and link not in chain:
        chain.append(link)
        if chain[-2].__cause__ is None and _classify_one(link) is Failure.MEMORY:
            chain.pop()  # It was caught and handled, as a search for the largest batch does.
            break
    return next((found for found in map(_classify_one, chain) if found is not Failure.ERROR), Failure.ERROR)


def _classify_one(error: BaseException) -> Failure:
    by_words = (failure for failure, words in _WORDS.items() if re.search(words, str(error)))
    by_class = (_CLASSES[base.__name__] for base in type(error).__mro__ if base.__name__ in _CLASSES)
    return next(by_words, None) or next(by_class, Failure.ERROR)


def describe_signal(number: int) -> str:
    return f"killed by {signal.Signals(number).name if number in set(signal.Signals) else f'signal {number}'}"


@dataclass
class Trail:
    """The latest attempts at one step that have lost ranks, as long as those had samples in common."""

    step: int | None = None
    _attempts: dict[int, list[range] | None] = field(default_factory=dict)
    """By generation: the samples of the ranks that failed. None stands for any."""
    _causes: list[str] = field(default_factory=list)

    def add(self, step: int, generation: int, cause: str, samples: range | None) -> None:
        """Count a failed rank. `samples` are known only once the step is watched, which its first failure starts."""
        if step != self.step:
            self.step, self._attempts, self._causes = step, {}, []
        if samples is None and self._attempts and generation not in self._attempts:
            return  # It has failed before it took any.
        so_far = self._attempts.get(generation, [])
        self._attempts[generation] = (so_far or None) if samples is None else [*(so_far or ()), samples]
        self._causes = [*self._causes[-3:], cause]

    def committed(self, step: int) -> None:
        if self.step is not None and step >= self.step:
            self.step = None

    def wants_save(self, step: int) -> bool:
        """Whether the state after `step` should be in a checkpoint before the next attempt."""
        return self.step == step + 1 and self._shared()[0] >= _FAILURES_BEFORE_SAVE

    def is_conclusive(self) -> bool:
        return self.step is not None and self._shared()[0] >= _MOST_FAILURES

    def describe(self) -> str | None:
        """What points to a bug or to bad data. None if no failure has come back."""
        attempts, samples = self._shared()
        if self.step is None or attempts < _FAILURES_BEFORE_SAVE:
            return None
        named = [str(part.start) if len(part) == 1 else f"{part.start} to {part[-1]}" for part in samples or ()]
        where = f", each time the one with the samples at positions {', '.join(named[:8])}" if named else ""
        return (
            f"{attempts} attempts at step {self.step} have lost a rank{where}, which points to a bug or to bad data "
            f"({'; '.join(self._causes)})"
        )

    def _shared(self) -> tuple[int, list[range] | None]:
        """How many of the latest attempts have samples in common, and which."""
        count, common = 0, None
        for samples in reversed(self._attempts.values()):
            if samples is not None:
                overlaps = (range(max(a.start, b.start), min(a.stop, b.stop)) for a in samples for b in common or [a])
                if not (narrower := sorted(set(filter(None, overlaps)), key=min)):
                    break
                common = narrower
            count += 1
        return count, common
