"""Plans and targets as messages between ranks. Their size follows the damage, not the size of the job."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from nonuniform.partition.placement import Placement
from nonuniform.partition.planner import Placements, Planner

Arrays = Mapping[str, np.ndarray]


def encode(planner: Planner, placements: Sequence[Placements], arrays: Arrays) -> bytes:
    """Several placements of each of the planner's sets and perhaps its pieces, and further `arrays`, compressed."""
    sets = [units for units in (*planner.sets, *planner.sharding.pieces) if units.name in placements[0]]
    listed = [each[units.name].trimmed() for each in placements for units in sets]
    nothing = np.empty(0, np.int64)
    message = io.BytesIO()
    np.savez_compressed(
        message,
        counts=np.array([len(placement.differing) for placement in listed], np.int64).reshape(len(placements), -1),
        differing=np.concatenate([nothing, *(placement.differing for placement in listed)]),
        bits=np.packbits(np.concatenate([nothing > 0, *(placement.tables.ravel() for placement in listed)])),
        **arrays,  # type: ignore[arg-type]
    )
    return message.getvalue()


def decode(planner: Planner, message: bytes) -> tuple[list[Placements], Arrays]:
    """The placements and arrays that `encode` was given."""
    arrays = dict(np.load(io.BytesIO(message), allow_pickle=False))
    counts, differing = arrays.pop("counts"), arrays.pop("differing")
    bits = np.unpackbits(arrays.pop("bits")).view(bool)
    decoded: list[Placements] = []
    for row in counts.tolist():
        placements = {}
        for units, count in zip((*planner.sets, *planner.sharding.pieces), row, strict=False):
            groups = planner.layout.scopes[units.scope]
            size = (groups.stages + count) * units.count * groups.width
            tables = bits[:size].reshape(groups.stages + count, units.count, groups.width)
            placements[units.name] = Placement(groups, tables, differing[:count])
            bits, differing = bits[size:], differing[count:]
        decoded.append(placements)
    return decoded, arrays
