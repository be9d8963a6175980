"""What one pipeline stage of a replica, or of an expert group, costs with so many ranks left."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nonuniform.partition.cutting import Cutting, price_cutting
from nonuniform.partition.hardware import Collective, Hardware
from nonuniform.partition.layout import Ints, Layout, Scope
from nonuniform.partition.leftovers import SHARING_BLOCKS
from nonuniform.simulator.parts import Part, PlaceExperts
from nonuniform.simulator.study import Study

_COLLECTIVES: tuple[Collective, ...] = ("all_gather", "reduce_scatter", "all_to_all")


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
    distinct: Any = 0.0
    """`parameters`, if the TP group held only one copy of each narrower part."""
    shared: Any = 0.0
    """Those of `parameters` that belong to shared heads."""
    sharers: Any = 0.0
    """`shared`, over all the ranks that share those heads."""
    attention: Any = 0.0
    """Attention's part of `compute`. The next four are the dense MLPs' parts of the first four."""
    mlp_compute: Any = 0.0
    mlp_fixed: Any = 0.0
    mlp_latency: Any = 0.0
    mlp_traffic: Any = 0.0

    def times(self, factor: Any) -> "Price":
        """For `factor` times the layers."""
        return Price(*(field * factor for field in self))._replace(imbalance=self.imbalance)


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


def replica_prices(study: Study, hardware: Hardware, share_heads: bool = False) -> PriceList:
    token_bytes = study.model.hidden_size * study.train.value_bytes

    def price(live: int) -> Price:
        _, weights, own_tokens, _ = study.model.replicated
        prices = [
            Price(*_compute(study, hardware, own_tokens / live, weights, 0), parameters=weights, distinct=weights)
        ]
        prices += [
            _part_price(study, hardware, part, live, share_heads).times(part.layers) for part in study.model.parts
        ]
        total = Price(*np.sum(prices, axis=0)).times(stage_share(study))
        return total._replace(saved_bytes=_saved(study, total.saved_bytes, token_bytes / live), imbalance=1.0)

    return PriceList(study.parallel.tp, price)


def _part_price(study: Study, hardware: Hardware, part: Part, live: int, share_heads: bool) -> Price:
    """Of one layer, with `saved_bytes` per token. The losses are spread over the part's groups, if it has several."""
    width, tp, value_bytes = study.parallel.degree(part.scope), study.parallel.tp, study.train.value_bytes
    slower_scores = round((hardware.score_cost - 1) * part.keys.scores / part.units.number)
    part = part._replace(units=part.units._replace(multiply_adds=part.units.multiply_adds + slower_scores))
    prices = []
    for ranks in {live * width // tp, -(-live * width // tp)} - {0}:
        spread, tokens = part.spread(width, ranks, share_heads), ranks / live
        gather, scatter, exchange = (hardware.collective(name, ranks) for name in _COLLECTIVES)
        sending = (part.gathered or study.model.hidden_size) / gather.bandwidth
        sending += study.model.hidden_size / scatter.bandwidth
        # The rank with a sequence's last queries gets nearly all of the shared heads' keys and values.
        sending += spread.shared_keys * part.keys.values / exchange.bandwidth
        work = spread.multiply_adds.max() * tokens, spread.parameters.max(), 1 + SHARING_BLOCKS * spread.sets
        prices.append(
            Price(
                *_compute(study, hardware, *work),
                latency=crossings(study) * (gather.latency + scatter.latency + spread.sets * exchange.latency),
                traffic=crossings(study) * study.data.seq_len * tokens * sending * value_bytes,
                parameters=spread.parameters.mean(),
                # The block's input and its norm are saved too.
                saved_bytes=(spread.saved.mean() * tokens + 2 * study.model.hidden_size / live) * value_bytes,
                distinct=spread.parameters.mean() * width / tp,
                shared=spread.shared_parameters,
                sharers=ranks / max(spread.sets, 1) * spread.shared_parameters,
            )
        )
    price = Price(*np.max(prices, axis=0))
    if part.scope is Scope.MLP:
        return price._replace(**{f"mlp_{name}": getattr(price, name) for name in Price._fields[:4]})
    return price._replace(attention=price.compute * (part.scope is Scope.ATTENTION))


def cutting_price(study: Study, hardware: Hardware) -> Cutting:
    """Of one stage."""
    layers = [
        (part.layers * stage_share(study), part.keys) for part in study.model.parts if part.scope is Scope.ATTENTION
    ]
    sizes = study.parallel.width, study.data.seq_len, study.train.value_bytes
    return price_cutting(layers, hardware, *sizes, forwards=1 + study.train.recompute)


def expert_prices(study: Study, hardware: Hardware, place: PlaceExperts, copies: int) -> PriceList:
    sizes, layout = study.model, study.parallel
    layers, one = sizes.moe_layers * stage_share(study), sizes.experts
    choices, value_bytes = sizes.choices, study.train.value_bytes

    def price(live: int) -> Price:
        if not layers:
            return Price()
        group = Layout.build(study.shape[2], layout.tp, layout.width)
        imbalance, held = place(one.number, group, live, copies, layout.spare_experts)
        rows = layers * choices * imbalance / live  # On the busiest rank, for each of the group's tokens.
        link, trips = hardware.collective("all_to_all", live), 2 * layers * crossings(study)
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


def stage_share(study: Study) -> float:
    """Every stage is charged for as many layers as the fullest, in the model's own mix of parts."""
    return _stage_layers(study) / study.model.layers


def crossings(study: Study) -> int:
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
