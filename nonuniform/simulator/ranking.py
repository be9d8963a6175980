"""The layouts that the trainer could give a model on a cluster, best first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, product

from nonuniform.config.schema import Degrees
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.failures import DEFAULT_DAYS
from nonuniform.simulator.hardware import Hardware
from nonuniform.simulator.parts import Part, PlaceExperts
from nonuniform.simulator.policies import POLICIES
from nonuniform.simulator.simulator import simulate
from nonuniform.simulator.study import MAX_TP, Failures, Study

MOST_STAGES = 32
MOST_EXPERT_RANKS = 128
_MOST_IDLE = 0.1
"""A layout that leaves more of the cluster unused is not considered."""
_FAILURES = 200

Peak = Callable[[Study], float]
"""The most bytes on a rank of the trainer, in a study's layout."""


@dataclass(frozen=True)
class Ranked:
    cost: CostModel
    memory: float
    """The trainer's peak on a rank, in bytes."""
    tokens_per_second: float
    goodput: float
    """With our live recovery."""
    goodput_dropping: float
    """With restarts that drop damaged replicas."""

    @property
    def kept_per_second(self) -> float:
        return self.tokens_per_second * self.goodput


def as_trained(study: Study) -> Study:
    """The trainer does not hide all traffic behind compute, and its gradients have 4 bytes at least."""
    layout = study.parallel.model_copy(update={"overlap": False})
    return study.with_layout(layout, gradient_bytes=max(study.train.value_bytes, 4))


def rank_layouts(
    study: Study, hardware: Hardware, place: PlaceExperts, peak: Peak, elastic: bool = False, count: int = 8
) -> list[Ranked]:
    """The `count` fastest that fit, and the study's own if it does, by tokens kept."""
    study = as_trained(study)
    fastest = islice(_fastest(_candidates(study, hardware), hardware, place, peak), count)
    chosen = {cost.study.model_dump_json(): cost for cost in (*fastest, *_fastest([study], hardware, place, peak))}

    ours = "nonuniform_elastic" if elastic else "nonuniform"
    policies = {name: POLICIES[name] for name in (ours, "drop_replica")}
    failures = _steadier(study.failures, study.cluster.gpus)
    ranked = []
    for cost in chosen.values():
        live, dropping = simulate(cost, policies, failures).policies.values()
        speed = study.train.global_batch * study.data.seq_len / cost.healthy.total
        ranked.append(Ranked(cost, peak(cost.study), speed, live.goodput, dropping.goodput))
    return sorted(ranked, key=lambda entry: -entry.kept_per_second)


def fastest_layout(study: Study, hardware: Hardware, place: PlaceExperts, peak: Peak) -> CostModel | None:
    """Of those that fit. A given `train.recompute` is kept."""
    free = "recompute" not in study.train.model_fields_set
    candidates = [each for each in _candidates(study, hardware) if free or each.train == study.train]
    return next(_fastest(candidates, hardware, place, peak), None)


def seconds_by_degree(whole: CostModel, place: PlaceExperts) -> dict[str, dict[int, float]]:
    """Each dense part's seconds per step at each TP degree that fits, the rest staying as in `whole`.

    Tokens are spread over all ranks between blocks, so a change of degree there costs no extra traffic.
    """
    study, hardware = whole.study, whole.hardware
    stages, stage_gpus = study.parallel.pp, study.gpus // study.parallel.pp

    def alone(part: Part, tp: int, pp: int) -> CostModel:
        layout = study.parallel.model_copy(update={"tp": tp, "pp": pp, "ep": None})
        cluster = study.cluster.model_copy(update={"gpus": stage_gpus * pp})
        changes = {"model": study.model.only(part), "parallel": layout, "cluster": cluster}
        return CostModel(study.model_copy(update=changes), hardware, place)

    degrees = sorted({*(tp for tp in _divisors(hardware.domain) if tp <= MAX_TP), study.parallel.tp})
    degrees = [tp for tp in degrees if stage_gpus % tp == 0 and stage_gpus // tp <= study.train.global_batch]
    table = {}
    for part in study.model.parts:
        memory = {tp: alone(part, tp, stages).healthy_memory for tp in degrees}
        # Timed as one stage, because the pipeline's own costs belong to no part.
        table[part.name] = {
            tp: alone(part, tp, 1).healthy.total / stages
            for tp in degrees
            if memory[tp] - memory[study.parallel.tp] <= hardware.memory - whole.healthy_memory
        }
    return table


def _fastest(candidates: Iterable[Study], hardware: Hardware, place: PlaceExperts, peak: Peak) -> Iterator[CostModel]:
    """Those that fit, fastest first. Of those with the same groups, only the best with and without FSDP are kept."""
    costs = filter(_fits, (CostModel(candidate, hardware, place) for candidate in candidates))
    seen = set()
    for cost in sorted(costs, key=lambda cost: cost.healthy.total):
        layout = cost.study.parallel
        key = (layout.tp, layout.pp, layout.width, layout.fsdp)
        if key not in seen and peak(cost.study) <= hardware.memory:
            seen.add(key)
            yield cost


def _steadier(failures: Failures, gpus: int) -> Failures:
    """Many layouts are simulated: a large cluster needs few samples, and a small one many days."""
    days = failures.days
    if days is None and failures.trace is None and failures.per_gpu_day:
        days = min(max(_FAILURES / failures.per_gpu_day / gpus, DEFAULT_DAYS), 3650)
    return failures.model_copy(update={"days": days, "samples": min(failures.samples, max(200_000 // gpus, 20))})


def _fits(cost: CostModel) -> bool:
    study, domain, width = cost.study, cost.hardware.domain, cost.study.parallel.width
    aligned = domain % width == 0 or width % domain == 0
    return aligned and study.dp <= study.train.global_batch and cost.healthy_memory <= cost.hardware.memory


def _shapes(study: Study, domain: int) -> Iterator[tuple[int, int, int]]:
    """Degrees of TP, which stays inside a domain, of the pipeline and of EP."""
    model, gpus = study.model, study.cluster.gpus
    degrees = [tp for tp in _divisors(domain) if tp <= min(model.heads, MAX_TP)]
    stages = sorted({1 << n for n in range(MOST_STAGES.bit_length())} | {study.parallel.pp})
    widths = [*_divisors(domain), *(domain << n for n in range(1, MOST_EXPERT_RANKS.bit_length()))]
    widest = min(model.experts.number, MOST_EXPERT_RANKS) if model.moe_layers else 0
    for tp, pp, ep in product(degrees, stages, widths):
        valid = pp <= model.layers and ep % tp == 0 and ep <= max(widest, tp)
        if valid and gpus % (ep * pp) <= _MOST_IDLE * gpus:
            yield tp, pp, ep


def _candidates(study: Study, hardware: Hardware) -> Iterator[Study]:
    given, layers = study.parallel, study.model.layers
    for (tp, pp, ep), sharding in product(_shapes(study, hardware.domain), ("none", "optimizer", "all")):
        for interleave in {min(chunks, layers // pp) if pp > 1 else 1 for chunks in (given.interleave, 2)}:
            changes: dict[str, object] = {"tp": tp, "pp": pp, "ep": ep if ep > tp else None, "interleave": interleave}
            changes |= {"shard_optimizer": sharding == "optimizer", "fsdp": sharding == "all"}
            changes |= {"state_copies": 2 if sharding == "none" else given.state_copies, "degrees": Degrees()}
            layout = given.model_copy(update=changes)
            yield from (study.with_layout(layout, recompute=recompute) for recompute in (False, True))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
