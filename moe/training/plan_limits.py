"""What `nonuniform plan` refuses to work out, so that it always ends soon and in bounded memory."""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from moe.training.config import Config
from nonuniform.errors import InputError
from nonuniform.partition.splits import block_size

MOST_CPU_SECONDS = 30.0
MOST_BYTES = 4 * 10**9
_SMALLER = "lower parallel.dp, parallel.ep or the model's sizes, or name fewer --failed ranks"


def check_plannable(config: Config) -> None:
    """Raise an `InputError` at once if one size alone is too large for the planner's tables."""
    model, parallel = config.model, config.parallel
    ep = parallel.ep or parallel.tp
    vocabulary_blocks = model.vocab_size // block_size(model.vocab_size)
    _limit("parallel.tp", parallel.tp, 1 << 12)
    _limit("parallel.ep", ep, 1 << 13)
    _limit("parallel.dp x parallel.tp x model.num_hidden_layers", parallel.world * model.num_hidden_layers, 1 << 26)
    _limit("model.num_attention_heads", model.num_attention_heads, 1 << 16)
    _limit("model.vocab_size in blocks (a multiple of 128 has the fewest)", vocabulary_blocks, 1 << 20)


@contextmanager
def bounded_effort() -> Iterator[None]:
    """Raise an `InputError` in the block once it has taken too much processor time or memory.

    Sizes that are each within their limit can still multiply. The bounds are the process's, so this suits a command.
    """

    def give_up(*_: object) -> None:
        raise InputError(f"this job is too large to plan in {MOST_CPU_SECONDS:g} s of processor time; {_SMALLER}")

    try:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # No other gets signals.
                undo.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, give_up))
                undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
                signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            # Otherwise the kernel would grant a huge table, and kill this process while it fills that.
            if soft == resource.RLIM_INFINITY and (sizes := Path("/proc/self/statm")).exists():
                mapped = int(sizes.read_text().split()[0]) * resource.getpagesize()
                undo.callback(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))
                resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES, hard))
            yield
    except MemoryError:
        raise InputError(f"this job is too large to plan in {MOST_BYTES / 1e9:g} GB of memory; {_SMALLER}") from None


def _limit(what: str, value: int, most: int) -> None:
    if value > most:
        raise InputError(f"this job is too large to plan: {what} is {value:,}, and the limit is {most:,}; lower it")
