"""Tensor-parallel layers over uneven shards. Each maps this rank's slice of the tokens to the same slice."""

from nonuniform.layers.attention import Attention
from nonuniform.layers.latent_attention import LatentAttention
from nonuniform.layers.mlp import GatedMLP
from nonuniform.layers.norm import RMSNorm
from nonuniform.layers.rotary_scaling import LinearScaling, Llama3Scaling, YarnScaling
from nonuniform.layers.vocabulary import Vocabulary

__all__ = [
    "Attention",
    "GatedMLP",
    "LatentAttention",
    "LinearScaling",
    "Llama3Scaling",
    "RMSNorm",
    "Vocabulary",
    "YarnScaling",
]
