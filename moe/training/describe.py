"""The model as the simulator sees it, read off the trainer's own, which is built without its weights."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from moe.architecture import Architecture
from moe.layers.mixture import MoELayer
from moe.models.decoder import Block, LanguageModel
from moe.training.config import Config
from nonuniform.layers import Attention, LatentAttention
from nonuniform.partition.layout import Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.shares import Shares
from nonuniform.runtime.lending import Lending, keys_of, share_planner
from nonuniform.simulator.parts import NOTHING, Description, Part, Units
from nonuniform.state.sharded import Shard


def describe_model(sizes: Architecture, seq_len: int, gated: bool = True) -> Description:
    """Without `gated`, each MLP and expert has two matrices instead of three."""
    with torch.device("meta"):
        model = LanguageModel(sizes)
    blocks = [part for layer in range(len(model.layers)) for part in _parts(model, sizes, layer, seq_len, gated)]
    parts = [part._replace(layers=layers) for part, layers in Counter(blocks).items()]
    mixtures = [module for module in model.modules() if isinstance(module, MoELayer)]
    ordinary = list(model.parameters())
    return Description(
        hidden_size=sizes.hidden_size,
        layers=sizes.num_hidden_layers,
        heads=sizes.num_attention_heads,
        parts=(*parts, _vocabulary(model)),
        replicated=Units(1, sum(w.numel() for w in ordinary), sum(w.numel() for w in ordinary if w.ndim > 1), 0),
        moe_layers=len(mixtures),
        experts=_experts(mixtures[0].experts, sizes.hidden_size, gated) if mixtures else NOTHING,
        choices=sizes.num_experts_per_tok,
    )


def planned_on_gloo(config: Config) -> bool:
    """A job that has not started is taken to run on GPUs, unless the config asks for CPUs or gloo."""
    return config.parallel.device == "cpu" or config.parallel.backend == "gloo"


def planned_shares(config: Config, planner: Planner, model: nn.Module, shards: Sequence[Shard], plan: Plan) -> Shares:
    """How a job of `config` divides a step under `plan`. `model` may be on the meta device."""
    train = config.train
    lending = Lending(config.data.seq_len) if config.megatron is None else None
    divider = share_planner(planner, model, shards, config, lending, planned_on_gloo(config))
    return divider.shares(plan, train.global_batch, train.micro_batch, train.elastic_batch)


def unit_parameters(shard: Shard) -> int:
    return sum(tensor.unit_size for tensor in shard.tensors.values() if tensor.trainable)


def _parts(model: LanguageModel, sizes: Architecture, layer: int, seq_len: int, gated: bool) -> Iterator[Part]:
    block = model.layers[layer]
    assert isinstance(block, Block)
    heads, *followers = _split_sets(block.attention)
    window = min(sizes.window(layer) or seq_len, seq_len)
    assert isinstance(block.attention, Attention | LatentAttention)
    keys = keys_of(block.attention, seq_len)
    queries = heads._replace(multiply_adds=heads.multiply_adds + int(keys.scores) // heads.number)
    name = "attention" if window == seq_len else "windowed attention"
    gathered = _latent_width(block.attention, sizes)
    yield Part(name, 1, queries, followers[0] if followers else NOTHING, gathered, Scope.ATTENTION, keys)
    for columns in _split_sets(block.mlp):
        name = "shared expert" if isinstance(block.mlp, MoELayer) else "dense MLP"
        yield Part(name, 1, columns if gated else _without_gate(columns))


def _latent_width(attention: nn.Module, sizes: Architecture) -> int | None:
    if not isinstance(attention, LatentAttention):
        return None
    return (attention.query_rank or sizes.hidden_size) + attention.kv_rank + attention.rotary_dim


def _vocabulary(model: LanguageModel) -> Part:
    """Looking up a row takes no product, and the logits are not kept."""
    (rows,) = _split_sets(model.head)
    tables = 1 if model.head is model.embedding else 2
    return Part("vocabulary", 1, rows._replace(parameters=tables * rows.parameters, saved=0), scope=Scope.VOCABULARY)


def _experts(experts: Shard, hidden: int, gated: bool) -> Units:
    """An expert keeps a value for each row or column of `hidden` weights, and the token as it came and as it left."""
    units = _units(experts) if gated else _without_gate(_units(experts))
    return units._replace(saved=units.multiply_adds // hidden + 2 * hidden)


def _split_sets(module: nn.Module) -> list[Units]:
    """Those that a TP group shares out."""
    return [_units(shard) for shard in module.modules() if isinstance(shard, Shard) and shard.scope is Scope.REPLICA]


def _units(shard: Shard) -> Units:
    """Each weight of a matrix is one multiply-add for a token, and each row has one value that backward needs."""
    matrices = [tensor for tensor in shard.tensors.values() if len(tensor.unit_shape) > 1]
    multiply_adds = sum(matrix.unit_size for matrix in matrices)
    return Units(shard.count, unit_parameters(shard), multiply_adds, sum(matrix.unit_shape[0] for matrix in matrices))


def _without_gate(units: Units) -> Units:
    return Units(units.number, *(2 * figure // 3 for figure in units[1:]))
