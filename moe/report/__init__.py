"""What a run did and what its failures cost, from its event log."""

from moe.report.page import write_report
from moe.report.scalars import write_tensorboard

__all__ = ["write_report", "write_tensorboard"]
