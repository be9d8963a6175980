"""What attention costs beyond whole sequences, in a pooled pass that cuts them."""

from collections.abc import Iterable
from typing import NamedTuple

from nonuniform.partition.hardware import Hardware


class Keys(NamedTuple):
    """Of one attention layer with all its heads, for one token in forward."""

    scores: float = 0
    """Multiply-adds."""
    values: int = 0
    """The width of its keys and values."""
    latent: int = 0
    """The width of the latent that they are expanded from, if they are."""
    expansion: int = 0
    """The multiply-adds of that."""
    queries: int = 0
    """The multiply-adds of the queries' expansion, during which keys and values can travel."""


class Cutting(NamedTuple):
    """In seconds, forward and backward. Some rank has only a sequence's last tokens, and needs nearly all of it."""

    scores: float
    """All of a sequence's, on one rank."""
    redone: float
    """Expanding the fetched latents."""
    traffic: float
    """The fetch, as far as the layer does not hide it."""
    fetch_keys: bool
    """Whether latent attention is faster if it fetches keys and values, and not latents."""


def price_cutting(
    layers: Iterable[tuple[float, Keys]], hardware: Hardware, ranks: int, seq_len: int, value_bytes: int, forwards: int
) -> Cutting:
    """For so many `layers` of each kind, on an EP group of so many `ranks`. Recomputation makes `forwards` 2."""
    link = hardware.links["inside" if ranks <= hardware.domain else "across", "all_to_all"]
    product, value = 2 * seq_len / hardware.flops, seq_len * value_bytes / link.bandwidth
    scores = redone = latents = expanded = 0.0
    for count, keys in layers:
        scores += count * (forwards + 2) * keys.scores * hardware.score_cost * product
        redone += count * (forwards + 2) * keys.expansion * product
        latents += count * (forwards + 1) * (link.latency + (keys.latent or keys.values) * value)
        sending, hiding = link.latency + keys.values * value, keys.queries * product
        expanded += count * (forwards * max(sending - hiding, 0) + max(sending - 2 * hiding, 0))
    if redone and expanded < redone + latents:
        return Cutting(scores, 0.0, expanded, True)
    return Cutting(scores, redone, latents, False)
