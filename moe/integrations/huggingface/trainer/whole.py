"""The whole model's weights on the leader, under the names that the script's model had."""

from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.own_names import export_metadata
from moe.integrations.deepspeed.whole_weights import gather
from moe.integrations.huggingface.trainer.team import Team, exchange
from nonuniform.checkpoint.state_dict import EXPORT, UNIT, Description
from nonuniform.runtime.step import Step
from nonuniform.state.sharded import ReplicatedTensor
from nonuniform.state.transfer import to_all_members


class WholeModel:
    def __init__(self, team: Team, built: dict[str, Tensor]) -> None:
        """`built` is the model's state dict from before AutoEP replaced its blocks."""
        self._team, self._model = team, team.engine.module
        self._layers = [module for module in self._model.modules() if isinstance(module, AdoptedExperts)]
        self._description = Description.model_validate(export_metadata(self._model)[EXPORT])
        self._fetches = team.engine.zero_optimization_partition_weights()
        self._spread = [(s, t) for s, t in team.job.state.model_tensors() if s in self._layers or self._fetches]
        self._keys = list(built)
        self._unused = {key: built[key] for key in self._description.lacking}
        self.spread_weights = sum(t.count * t.unit_size for layer in self._layers for t in layer.tensors.values())
        """How many weights the experts have, unless every rank has them all as ordinary parameters."""

    def spread_dense(self) -> None:
        """Bring the ordinary weights up to date on all ranks. One that has just rejoined may lead before it has any."""

        def spread(step: Step) -> None:
            step.transfer.finish()
            transfer = to_all_members(self._team.job.state, step.plan, step.mesh)
            transfer.start()
            transfer.finish()

        self._team.with_weights("saving the model", spread)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole on the leader. With AutoEP or ZeRO-3, all ranks call this together."""
        self._team.check_step()
        if not self._spread:
            return self._model.state_dict()
        now = self._team.with_weights("save_model", self._gather)
        if not self._team.engine.is_leader:
            return {}
        now = self._model.state_dict() | now
        values = {key: now[key] for key in self._keys if key in now}
        for key, entry in self._description.entries.items():
            value = entry.join([now.pop(name).cpu() for name in entry.parts])
            rows = (
                {key.replace(UNIT, str(unit)): row for unit, row in enumerate(value)} if UNIT in key else {key: value}
            )
            values |= {name: row.reshape(entry.shape).contiguous() for name, row in rows.items()}
        return values | self._unused

    def _gather(self, step: Step) -> dict[str, Tensor]:
        world = step.mesh.world
        step.transfer.finish()
        leader = next(rank for rank, says in exchange(world, self._team.engine.is_leader).items() if says)
        gathered: dict[str, Tensor] = {}
        for tensor, rows in gather(world, step.plan, self._spread, leader).items():
            whole = rows.view(tensor.parameter.shape) if isinstance(tensor, ReplicatedTensor) else rows
            gathered |= dict.fromkeys([tensor.name, *tensor.aliases], whole)
        return gathered
