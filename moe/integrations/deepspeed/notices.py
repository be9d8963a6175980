"""What a user should know before the first failure."""

from deepspeed.moe.sharded_moe import TopKGate
from torch import nn

from moe.architecture import ExpertParallel
from moe.integrations.deepspeed.config import SECTION, PluginSettings
from moe.integrations.deepspeed.layers import RoutedLayer
from nonuniform import torch_private

NO_OPTIMIZER_STATE = "optimizer.state_dict() has no moments, since the job holds them; use engine.save_checkpoint"


def redundancy_notice(settings: PluginSettings, hosts: int) -> str | None:
    """What a failure will cost if experts have one copy, or what the second costs where stock has one."""
    parallel: ExpertParallel = settings.parallel
    if parallel.ep != parallel.world:
        return None
    key, every = f"{SECTION}.parallel.expert_copies", settings.checkpoint.every
    periodic = f" (or the one written every {every} steps)" if settings.output and every else ""
    cost = f"a rollback to the last checkpoint that the script saved{periodic}, or the whole run if there is none"
    if parallel.copies(hosts) == 1:
        mend = f"; set {key} to 2 to avoid that" if parallel.world > 1 else ""
        return f"every expert has just one copy, so a failure will cost {cost}{mend}"
    if parallel.expert_copies is None:
        return (
            f"with one expert group, every expert would have just one copy and a failure would cost {cost}; "
            f"a second copy is kept instead, which doubles the experts' memory (set {key} to 1 or 2 to choose)"
        )
    return None


def layout_notice(model: nn.Module) -> str | None:
    """The options in use that tie the result to the layout. Whether the balance loss is, shows after a step."""
    found = []
    for module in model.modules():
        if isinstance(module, TopKGate):
            found += ["capacity drops (drop_tokens)"] * module.drop_tokens
            noisy = module.noisy_gate_policy == "Jitter" or (module.noisy_gate_policy == "RSample" and module.k == 1)
            found += ["gate noise (noisy_gate_policy)"] * noisy
            found += ["gate sampling (top2_2nd_expert_sampling)"] * (module.k == 2 and module.top2_2nd_expert_sampling)
        elif isinstance(module, RoutedLayer) and module.balance_loss_used:
            found.append("the per-rank balance loss (l_aux)")
        elif isinstance(module, torch_private.BatchNorm):
            found.append("batch normalisation")
        names = ["p"] if isinstance(module, torch_private.Dropout) else ["dropout", "attention_dropout"]
        rates = [getattr(module, name, None) for name in names]
        found += ["dropout"] * (module.training and any(isinstance(rate, float) and rate > 0 for rate in rates))
    if getattr(getattr(model, "config", None), "output_router_logits", False):
        found.append("the per-rank balance loss (output_router_logits)")
    if not found:
        return None
    return (
        f"the result depends on the layout through {', '.join(dict.fromkeys(found))}: "
        "after a failure training goes on, but its losses will differ from an unbroken run's"
    )
