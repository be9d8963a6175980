"""What transformers leaves to rank 0 goes to the job's leader."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from transformers import TrainerState
from transformers.trainer_callback import CallbackHandler

from moe.integrations.deepspeed import Engine
from moe.integrations.deepspeed.leader import let_save_pretrained
from nonuniform.coordinator.client import Client


class Leader:
    """A process has one engine. Until then, stock's rules apply."""

    engine: ClassVar[Engine | None] = None
    questions = 0
    """How often any code has asked."""

    @classmethod
    def follow(cls, engine: Engine) -> None:
        cls.engine = engine
        let_save_pretrained(lambda: engine.is_leader)

    @classmethod
    def of_job(cls, stock: bool) -> bool:
        cls.questions += 1
        return stock if cls.engine is None else cls.engine.is_leader

    @classmethod
    def of_host(cls, stock: bool) -> bool:
        if cls.engine is None or (client := Client.current()).hosts == 1:
            return cls.of_job(stock)
        cls.questions += 1
        host = client.rank // client.local_world
        return client.rank == min(rank for rank in cls.engine.live_ranks if rank // client.local_world == host)


def follow_leader(args: Any) -> None:
    """Change the class of these `TrainingArguments` in place, since the script and its callbacks hold them too."""
    stock: Any = getattr(args, "stock_class", type(args))  # An earlier Trainer may have had them.

    class Following(stock):
        stock_class = stock

        @property
        def should_save(self) -> bool:
            return Leader.of_job(super().should_save)

        @property
        def should_log(self) -> bool:
            return (Leader.of_host if self.log_on_each_node else Leader.of_job)(super().should_log)

        @property
        def device(self) -> torch.device:
            """A rank that rejoins may have another GPU than that of its LOCAL_RANK."""
            return super().device if Leader.engine is None else Leader.engine.device

        def __reduce_ex__(self, protocol: Any) -> Any:
            """`training_args.bin` must load without this package."""
            plain = object.__new__(stock)
            vars(plain).update(vars(self))
            return object.__new__, (stock,), plain.__reduce_ex__(protocol)[2]

    Following.__name__ = stock.__name__
    args.__class__ = Following


def _asking(name: str, ask: Callable[[bool], bool]) -> Any:
    return property(lambda state: ask(vars(state)[name]), lambda state, value: vars(state).update({name: value}))


class FollowingState(TrainerState):
    is_world_process_zero = _asking("is_world_process_zero", Leader.of_job)
    is_local_process_zero = _asking("is_local_process_zero", Leader.of_host)


class FollowingHandler(CallbackHandler):
    """A callback that asks for rank 0 in `on_train_begin` gets that event again on a rank that becomes the leader."""

    _waiting: list[Any] | None = None
    """Those callbacks, on a rank that has not led yet. None outside training."""
    _roles = (False, False)

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        roles = (state.is_world_process_zero, state.is_local_process_zero)
        if event == "on_train_begin":
            if self._waiting is None:  # Not after a rollback.
                self._waiting, self._roles = [], roles
                for callback in list(self.callbacks):
                    asked = Leader.questions
                    control = self._begin(callback, args, state, control)
                    self._waiting += [callback] * (Leader.questions > asked)
            return control
        if self._waiting and roles > self._roles:
            self._roles = roles
            for callback in self._waiting:
                if getattr(callback, "_initialized", False):
                    callback._initialized = False  # transformers' loggers set themselves up only once.
                control = self._begin(callback, args, state, control)
        if event == "on_train_end":
            self._waiting = None
        return super().call_event(event, args, state, control, **kwargs)

    def _begin(self, callback: Any, args: Any, state: Any, control: Any) -> Any:
        alone = copy.copy(self)
        alone.callbacks = [callback]
        return CallbackHandler.call_event(alone, "on_train_begin", args, state, control)
