"""What a job tells the planner of its shares: its model's work, and its hardware."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from nonuniform.config.schema import Settings
from nonuniform.errors import InputError
from nonuniform.layers import Attention, GatedMLP, LatentAttention, Vocabulary
from nonuniform.partition.cutting import Keys
from nonuniform.partition.layout import Scope
from nonuniform.partition.leftovers import ShareLeftovers
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import spread
from nonuniform.partition.workload import SharePlanner, Work, Workload
from nonuniform.state.sharded import ReplicatedTensor, Shard

_HEAD_WEIGHTS = {"query", "key", "value", "key_value", "output", "query_bias", "key_bias", "value_bias", "norm", "sink"}


@dataclass(frozen=True)
class Lending:
    """Lets a job lend and pool tokens, as `parallel.lend_tokens` says. See docs/lending.md.

    Every rank must then run the same layers in each pass of `Step.micro_batches`, with `MicroBatch.tokens`.
    If the model has `Attention` or `LatentAttention`, no other layer may mix the tokens of a sequence.

    Args:
        seq_len: The tokens of a sample. It steers the planner and sizes the loans, so a typical length will do.
            All ranks must give the same.
    """

    seq_len: int

    def __post_init__(self) -> None:
        if type(self.seq_len) is not int or self.seq_len < 1:
            raise InputError(f"Lending's seq_len must be a whole number of at least 1, not {self.seq_len!r}")


def check_lending(settings: Settings, lending: Lending | None) -> None:
    if not isinstance(lending, Lending | None):
        raise InputError(f"lending must be Lending(seq_len) or None, not {lending!r}")
    if lending is None and settings.parallel.lend_tokens is True:
        raise InputError(
            "parallel.lend_tokens is true, but this loop or model does not lend tokens; set it to auto, or with the "
            "step API pass Job(lending=Lending(seq_len))"
        )


def keep_extended_heads_whole(model: nn.Module) -> None:
    """Code that takes each of a rank's heads for its own would count a shared head once for each of its ranks."""
    for layer in _extended_attentions(model):
        if isinstance(layer.heads.policy, ShareLeftovers):
            layer.heads.policy = spread


def _extended_attentions(model: nn.Module) -> list[Attention | LatentAttention]:
    """Those that the user has given a method, a weight for each head, or a set that follows the heads."""
    modules, extended = list(model.modules()), []
    followers = [module for module in modules if isinstance(module, Shard) and module.followed]
    for layer in (module for module in modules if isinstance(module, Attention | LatentAttention)):
        own = [layer.heads, layer.kv_heads] if isinstance(layer, Attention) else [layer.heads]
        has_method = any(inspect.isfunction(getattr(type(layer), name, None)) for name in vars(layer))
        has_weight = any(shard.tensors.keys() - _HEAD_WEIGHTS for shard in own)
        has_follower = any(shard.followed[0] in own and shard not in own for shard in followers)
        if has_method or has_weight or has_follower:
            extended.append(layer)
    return extended


def share_planner(
    planner: Planner, model: nn.Module, shards: Sequence[Shard], settings: Settings, lending: Lending | None, gloo: bool
) -> SharePlanner:
    """For a `model` with these `shards`, in a job whose backend is `gloo` or NCCL."""
    parallel = settings.parallel
    hardware = settings.cluster.figures(gloo)
    workload = read_workload(model, shards, None if lending is None else lending.seq_len, hardware.score_cost)
    return SharePlanner(planner, workload, hardware, parallel.dp, parallel.lend_tokens, bool(parallel.fsdp))


def read_workload(model: nn.Module, shards: Sequence[Shard], seq_len: int | None, score_cost: float = 1.0) -> Workload:
    """Each weight of a matrix is one multiply-add for each token that passes it."""
    works = {shard.name: Work(_matrix_weights(shard)) for shard in shards}
    tables = []
    for module in model.modules():
        if isinstance(module, Attention | LatentAttention):
            heads, keys = module.heads, keys_of(module, seq_len or 0)
            works[heads.name] = Work(_matrix_weights(heads) + score_cost * keys.scores / heads.count, "attention", keys)
        elif isinstance(module, GatedMLP):
            works[module.columns.name] = works[module.columns.name]._replace(kind="dense")
        elif isinstance(module, Vocabulary):
            tables.append(module.rows.name)
        children = list(module.children())
        for experts in (child for child in children if isinstance(child, Shard) and child.scope is Scope.GROUP):
            found = (getattr(each, "top_k", None) for each in (module, *children))
            top_k = max((each for each in found if isinstance(each, int)), default=1)
            works[experts.name] = Work(_matrix_weights(experts) * top_k / experts.count, "experts")
    for name in tables[:-1]:  # The last is the output layer. Looking up a row takes no product.
        del works[name]
    works = {name: work for name, work in works.items() if work.multiply_adds}
    blocks = [shard for shard in shards if shard.name in works and works[shard.name].kind != "other"]
    blocks.sort(key=lambda shard: works[shard.name].kind == "attention")  # An MLP's first matrix reads whole tokens.
    matrices = (tensor for shard in blocks for tensor in shard.tensors.values() if len(tensor.unit_shape) > 1)
    hidden_size, value_bytes = next(((each.unit_shape[-1], each.dtype.itemsize) for each in matrices), (0, 0))
    return Workload(works, seq_len, hidden_size, value_bytes, _may_pool(model, shards))


def _may_pool(model: nn.Module, shards: Sequence[Shard]) -> bool:
    """Any other attention would take a part of a sequence for a whole one, and a TP shard would sum over the team."""
    heads = {module.heads for module in model.modules() if isinstance(module, Attention | LatentAttention)}
    if any(shard.part is Scope.ATTENTION and shard not in heads for shard in shards):
        return False
    if not all(isinstance(shard.policy, ShareLeftovers) for shard in heads):  # The user has extended that layer.
        return False
    # A subclass inherits its shard's part, though its forward may work in the whole group.
    others = {type(module) for module in model.modules() if isinstance(module, GatedMLP | Vocabulary)}
    if others - {GatedMLP, Vocabulary}:
        return False
    kinds = {type(module) for module in model.modules() if isinstance(module, Attention | LatentAttention)}
    split = (shard for shard in shards if shard.scope not in (Scope.RANK, Scope.GROUP) and not shard.followed)
    return bool(kinds) and kinds <= {Attention, LatentAttention} and all(shard.part is not None for shard in split)


def keys_of(layer: Attention | LatentAttention, seq_len: int) -> Keys:
    # A causal query meets the keys before it, up to the window: half the sequence on average if there is none.
    window, heads = min(layer.sliding_window or seq_len, seq_len), layer.heads.count
    seen = window - window * window / (2 * max(seq_len, 1))
    if isinstance(layer, Attention):
        return Keys(heads * round(seen * 2 * layer.head_dim), 2 * layer.kv_heads.count * layer.head_dim)
    sizes = {name: heads * tensor.unit_size for name, tensor in layer.heads.tensors.items()}
    return Keys(
        scores=heads * round(seen * (layer.plain_dim + layer.rotary_dim + layer.value_dim)),
        values=heads * (layer.plain_dim + layer.value_dim) + layer.rotary_dim,
        latent=layer.kv_rank + layer.rotary_dim,
        expansion=sizes["key_value"],
        queries=sizes["query"],
    )


def _matrix_weights(shard: Shard) -> int:
    """Of one unit."""
    return sum(
        tensor.unit_size
        for tensor in shard.tensors.values()
        if (tensor.parameter.dim() if isinstance(tensor, ReplicatedTensor) else len(tensor.unit_shape)) > 1
    )
