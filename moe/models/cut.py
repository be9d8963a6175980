"""How a pipeline cuts the decoder. Its layers are the embedding, the blocks, and the output layer with its norm."""

from moe.architecture import Architecture
from moe.models.flops import layer_multiply_adds
from nonuniform.partition.schedule import cut_layers


def layer_costs(sizes: Architecture, seq_len: int) -> list[float]:
    """[num_hidden_layers + 2]: the multiply-adds of each layer's forward for a token."""
    return [0.0, *layer_multiply_adds(sizes, seq_len), sizes.hidden_size * sizes.vocab_size]


def cut_model(sizes: Architecture, seq_len: int, chunks: int) -> list[range]:
    """The layers of each chunk, as the trainer runs them. The embedding is layer 0, so block `i` is layer `i + 1`."""
    return cut_layers(layer_costs(sizes, seq_len), chunks)
