"""What libraries leave to rank 0 goes to whichever rank leads: DeepSpeed's monitors and log, and `save_pretrained`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed.comm
from deepspeed.monitor.monitor import MonitorMaster


def as_rank_0(is_leader: bool) -> AbstractContextManager[Any]:
    """Inside, DeepSpeed takes the leader for rank 0, and no other rank."""
    return mock.patch.object(deepspeed.comm, "get_rank", lambda *_, **__: int(not is_leader))


def let_save_pretrained(may_save: Callable[[], bool]) -> None:
    """transformers writes nothing on any rank but 0, whatever it is told, and does not say so."""
    if (models := sys.modules.get("transformers.modeling_utils")) is not None:
        models.PreTrainedModel.should_save_on_this_rank = lambda _, is_main_process: is_main_process and may_save()


class LeaderMonitor:
    """Stands for the engine's `MonitorMaster`. A rank opens its writers when it first has to write."""

    def __init__(self, stock: MonitorMaster, rank: int, is_leader: Callable[[], bool]) -> None:
        self._stock, self._is_open, self._is_leader = stock, rank == 0, is_leader

    def write_events(self, event_list: list[tuple[str, float, int]]) -> None:
        if not self._is_leader():
            return
        with as_rank_0(True):
            if not self._is_open:
                self._stock, self._is_open = MonitorMaster(self._stock.monitor_config), True
            if (csv := self._stock.csv_monitor) is not None and not csv.filenames:
                # Otherwise each new leader would add a heading in the middle of the files.
                csv.filenames = [path.stem for path in Path(csv.log_dir).glob("*.csv")]
            self._stock.write_events(event_list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)
