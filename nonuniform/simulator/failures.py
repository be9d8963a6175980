"""Which GPUs are down, and when: from rates, from a trace, or as a fixed share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.simulator.study import Failures
from nonuniform.simulator.trace import read_trace

MAX_FAILURES = 1_000_000
DEFAULT_DAYS = 30.0


@dataclass(frozen=True)
class History:
    """Failure i has the `radius` GPUs of site `sites[i]` down from day `starts[i]` until day `ends[i]`."""

    gpus: int
    radius: int
    days: float
    sites: Ints
    starts: Floats
    ends: Floats

    def down(self, day: float) -> Mask:
        return _mask(self.sites[(self.starts <= day) & (day < self.ends)], self.radius, self.gpus)

    def within(self, times: Floats) -> Floats:
        """Those of `times` that fall in the simulated days, in order and once each."""
        return np.unique(times[(times > 0) & (times < self.days)])


def failure_history(failures: Failures, gpus: int) -> History | None:
    """None for a fixed failed fraction, which has no time."""
    if failures.failed_fraction is not None:
        return None
    random = np.random.default_rng(failures.seed)
    return _from_rates(failures, gpus, random) if failures.trace is None else _replay(failures, gpus, random)


def states(failures: Failures, gpus: int, history: History | None) -> Iterator[Mask]:
    """`failures.samples` masks of the GPUs that are down: at evenly spaced times, or drawn at random."""
    random, radius = np.random.default_rng(failures.seed), failures.gpus_per_failure
    sites = -(-gpus // radius)
    for middle in np.arange(failures.samples) + 0.5:
        if history is not None:
            yield history.down(middle * history.days / failures.samples)
        else:  # Rounded up as often as makes the mean come out right, which matters in a small cluster.
            count = int((failures.failed_fraction or 0) * sites + middle / failures.samples)
            yield _mask(random.choice(sites, count, replace=False), radius, gpus)


def _mask(sites: Ints, radius: int, gpus: int) -> Mask:
    down = np.zeros(-(-gpus // radius), bool)
    down[sites] = True
    return down.repeat(radius)[:gpus]


def _from_rates(failures: Failures, gpus: int, random: np.random.Generator) -> History:
    days, software = failures.days or DEFAULT_DAYS, failures.software_repair_hours / 24
    # Starting earlier than day 0 leaves the repairs of an ordinary day in progress.
    earlier = max(failures.hardware_repair_days[1], software)
    expected = failures.per_gpu_day * gpus * (earlier + days)
    _check_count(expected)
    count = random.poisson(expected)
    starts = random.uniform(-earlier, days, count)
    hardware = random.random(count) < failures.hardware_share
    repairs = np.where(hardware, random.uniform(*failures.hardware_repair_days, count), software)
    radius = failures.gpus_per_failure
    return History(gpus, radius, days, random.integers(gpus, size=count) // radius, starts, starts + repairs)


def _replay(failures: Failures, gpus: int, random: np.random.Generator) -> History:
    """Copies of the trace cover the cluster, each but the first starting at a random day and going round."""
    assert failures.trace is not None
    trace = read_trace(failures.trace)
    seen, days = int(trace.nodes.max()) + 1, failures.days or trace.days
    if (watched := failures.trace_nodes or seen) < seen:
        raise InputError(f"failures.trace_nodes is {watched}, but {failures.trace} names {seen} nodes")
    copies, laps = -(-gpus // (watched * failures.node_gpus)), int(np.ceil(days / trace.days)) + 1
    _check_count(copies * laps * len(trace.nodes))

    shifts = np.append(0, random.uniform(0, trace.days, copies - 1))
    offsets = (np.arange(laps)[:, None] * trace.days - shifts)[:, :, None]  # [laps, copies, 1]
    nodes = random.permutation(copies * watched).reshape(copies, watched)[:, trace.nodes]
    per_node = failures.node_gpus // failures.gpus_per_failure
    sites = nodes * per_node + random.integers(per_node, size=(laps, *nodes.shape))
    ours = sites * failures.gpus_per_failure < gpus
    starts, ends = (trace.starts + offsets)[ours], (trace.ends + offsets)[ours]
    return History(gpus, failures.gpus_per_failure, days, sites[ours], starts, ends)


def _check_count(count: float) -> None:
    if count > MAX_FAILURES:
        raise InputError(
            f"that makes {count:,.0f} failures and the limit is {MAX_FAILURES:,}; "
            "lower failures.days, failures.per_gpu_day or the repair times"
        )
