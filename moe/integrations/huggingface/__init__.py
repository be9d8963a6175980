"""Hugging Face folders, in and out (docs/checkpoints.md), and the Trainer (docs/huggingface-trainer.md)."""

from typing import TYPE_CHECKING

from nonuniform.lazy import lazy_exports

if TYPE_CHECKING:
    from moe.integrations.huggingface.folder import Pretrained
    from moe.integrations.huggingface.trainer import Trainer
    from moe.integrations.huggingface.weights import PretrainedWeights

__all__ = ["Pretrained", "PretrainedWeights", "Trainer"]

__getattr__ = lazy_exports(__name__, __all__, ("folder", "weights", "trainer"))
