"""`transformers.Trainer` on the DeepSpeed plug-in. See docs/huggingface-trainer.md."""

from moe.integrations.huggingface.trainer.cpu import allow_deepspeed_on_cpus
from moe.integrations.huggingface.trainer.trainer import Trainer

__all__ = ["Trainer"]

allow_deepspeed_on_cpus()  # Now, because `TrainingArguments` counts the ranks before there is a Trainer.
