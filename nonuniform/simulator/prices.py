"""What one pipeline stage of a replica, or of an expert group, costs with so many ranks left."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nonuniform.partition.hardware import Hardware
from nonuniform.partition.layout import Ints, Layout
from nonuniform.simulator.parts import PlaceExperts
from nonuniform.simulator.study import Study


class Price(NamedTuple):
    """For a forward and a backward pass. Each field is a number, or an array of them."""

    compute: Any = 0.0
    """Seconds per sequence on the busiest rank."""
    fixed: Any = 0.0
    """Seconds per pass, whatever its size: reading the weights, and overheads."""
    latency: Any = 0.0
    """Seconds per pass in collectives, whatever its size."""
    traffic: Any = 0.0
    """Seconds per sequence in collectives: a replica's sequence, or one that a single rank dispatches."""
    parameters: Any = 0.0
    """On a rank. The planner turns the remainders from layer to layer, so this is the mean."""
    saved_bytes: Any = 0.0
    """Activations on a rank, per sequence."""
    imbalance: Any = 1.0


class PriceList:
    """Prices by the number of live ranks. Each is planned once, when first asked for."""

    def __init__(self, width: int, price: Callable[[int], Price]) -> None:
        self._price = price
        self._table = np.tile(np.array(Price())[:, None], width + 1)
        self._known = np.arange(width + 1) == 0

    def __getitem__(self, live: Ints | int) -> Price:
        for count in np.unique(np.extract(~self._known[live], live)).tolist():
            self._table[:, count], self._known[count] = self._price(count), True
        return Price(*(row[live] for row in self._table))


def replica_prices(study: Study, hardware: Hardware) -> PriceList:
    token_bytes = study.model.hidden_size * study.train.value_bytes

    def price(live: int) -> Price:
        links = [hardware.collective(name, live) for name in ("all_gather", "reduce_scatter")]
        _, weights, own_tokens, _ = study.model.replicated
        total = np.array([own_tokens / live, weights, weights, 0, 0, 0])
        for part in study.model.parts:
            held, multiply_adds, saved = part.spread(study.parallel.tp, live)
            # The block's input and its norm are saved too.
            kept = saved.mean() * study.train.value_bytes + 2 * token_bytes / live
            widths = np.array([part.gathered or study.model.hidden_size, study.model.hidden_size])
            sending = (widths * study.train.value_bytes / [link.bandwidth for link in links]).sum()
            total += part.layers * np.array([multiply_adds.max(), held.max(), held.mean(), kept, sending, 1])
        multiply_adds, widest, held, kept, sending, blocks = total * _stage_share(study)
        return Price(
            *_compute(study, hardware, multiply_adds, widest, blocks),
            latency=_crossings(study) * blocks * sum(link.latency for link in links),
            traffic=_crossings(study) * study.data.seq_len * sending,
            parameters=held,
            saved_bytes=_saved(study, kept, token_bytes / live),
        )

    return PriceList(study.parallel.tp, price)


def expert_prices(study: Study, hardware: Hardware, place: PlaceExperts, copies: int) -> PriceList:
    sizes, layout = study.model, study.parallel
    layers, one = sizes.moe_layers * _stage_share(study), sizes.experts
    choices, value_bytes = sizes.choices, study.train.value_bytes

    def price(live: int) -> Price:
        if not layers:
            return Price()
        group = Layout.build(study.shape[2], layout.tp, layout.width)
        imbalance, held = place(one.number, group, live, copies, layout.spare_experts)
        rows = layers * choices * imbalance / live  # On the busiest rank, for each of the group's tokens.
        link, trips = hardware.collective("all_to_all", live), 2 * layers * _crossings(study)
        return Price(
            *_compute(study, hardware, rows * one.multiply_adds, layers * np.ceil(held) * one.parameters, layers),
            latency=trips * link.latency,
            traffic=trips * study.data.seq_len * choices * sizes.hidden_size * value_bytes / link.bandwidth,
            parameters=layers * held * one.parameters,
            saved_bytes=_saved(study, rows * one.saved * value_bytes, 0),
            imbalance=imbalance,
        )

    return PriceList(layout.width, price)


def _stage_layers(study: Study) -> int:
    return -(-study.model.layers // study.parallel.pp)


def _stage_share(study: Study) -> float:
    """Every stage is charged for as many layers as the fullest, in the model's own mix of parts."""
    return _stage_layers(study) / study.model.layers


def _crossings(study: Study) -> int:
    """How often a pass goes through each block: forward, backward, and forward again if it recomputes."""
    return 2 + study.train.recompute


def _compute(study: Study, hardware: Hardware, multiply_adds: float, held: float, blocks: float) -> tuple[float, float]:
    """Backward is two matrix products for each of forward's, and each product goes through its weights."""
    products = 3 + study.train.recompute
    return (
        products * 2 * multiply_adds * study.data.seq_len / hardware.flops,
        products * held * study.train.value_bytes / hardware.memory_bandwidth + blocks * hardware.block_overhead,
    )


def _saved(study: Study, per_token: float, layer_input: float) -> float:
    if study.train.recompute:  # Each layer's input, and the whole of one layer.
        per_token = per_token / _stage_layers(study) + layer_input * _stage_layers(study)
    return per_token * study.data.seq_len
