"""The model families, one a file. Nothing here imports torch."""

from moe.models.families import deepseek_v3, gpt_oss, llama, mixtral, olmoe, qwen2_moe, qwen3, qwen3_moe
from moe.models.families.family import Family

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (qwen3_moe, mixtral, olmoe, qwen2_moe, deepseek_v3, gpt_oss, llama, qwen3)
}
