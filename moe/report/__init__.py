"""What a run did and what its failures cost, from its event log."""

from typing import TYPE_CHECKING

from nonuniform.lazy import lazy_exports

if TYPE_CHECKING:
    from moe.report.page import write_report
    from moe.report.tensorboard import write_tensorboard

__all__ = ["write_report", "write_tensorboard"]
__getattr__ = lazy_exports(__name__, __all__, ["tensorboard", "page"])
