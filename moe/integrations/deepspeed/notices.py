"""What a user should know before the first failure."""

from collections.abc import Mapping
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.moe.sharded_moe import TopKGate
from torch import nn

from moe.architecture import ExpertParallel
from moe.integrations.deepspeed.config import SECTION, PluginSettings
from moe.integrations.deepspeed.layers import RoutedLayer
from nonuniform import torch_private
from nonuniform.state.plain import from_plain

NO_OPTIMIZER_STATE = "optimizer.state_dict() has no moments, since the job holds them; use engine.save_checkpoint"
OWN_LOADER = (
    "the script deals out its own samples, so those of a lost rank are left out until it is back; "
    "to keep them all, pass training_data to initialize, or use engine.train_batch"
)
NOT_TRAINED = (
    "{} is not trained, though the script has unfrozen it. As in stock, a weight must be in the optimizer at "
    "initialize, and under ZeRO or with 16-bit weights it must not be frozen then"
)
EARLY_EVALUATION = "rank {} evaluates before its first step since it rejoined, so without weights; ignore the result"
EXPERTS_MOVED = (
    "Experts have moved to or from this rank since initialize, which changes model.named_parameters(). If the script "
    "keeps something for each parameter, such as a moving average, that must allow for new names."
)
LOADED_IN_PLACE = (
    "load_state_dict after initialize misses the optimizer's float32 weights: stock's next step undoes it, and so does "
    "the job's for 16-bit weights and sharded experts. To train from such weights, load them before initialize"
)
NOT_GATHERED = "as in stock, save_16bit_model writes nothing unless stage3_gather_16bit_weights_on_model_save is true"
KEPT_GRADIENTS = "as in stock, zero_grad does not discard the gradients that ZeRO has already summed over the ranks"
UNSAVED_VALUES = "what safe_set_* has set since the last step takes effect in the next, so this checkpoint lacks it"


def resume_notice(earlier: Mapping[str, Any], now: Mapping[str, Any], step: int) -> str | None:
    """Which settings of this launch the checkpoint in `output` overrides. Both are as `settings_of` gives them."""
    changed = [key for key in now if key in earlier and earlier[key] != now[key]]
    if not changed:
        return None
    listed = "; ".join(_change(key, earlier[key], now[key]) for key in changed[:4])
    return (
        f"the job has resumed at step {step} with the checkpoint's settings, and NOT with this launch's ({listed}); "
        "to use the new ones, choose another output, or set them on the optimizer and scheduler after initialize"
    )


def _change(key: str, earlier: Any, now: Any) -> str:
    return f"{key} is {from_plain(now)!s:.80}, and was {from_plain(earlier)!s:.80}"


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


def precision_notice(engine: DeepSpeedEngine) -> str | None:
    """Where stock goes wrong with 16-bit weights and no ZeRO, and the job does not follow it."""
    if engine.zero_optimization():
        return None
    if engine.fp16_enabled():
        return (
            "with fp16 and no ZeRO, the steps are those of a plain torch loop with loss scaling; they differ from "
            "DeepSpeed 0.20.4's, which divides the gradients by a loss scale that it has not applied"
        )
    if engine.bfloat16_enabled() and engine.has_moe_layers and engine.gradient_clipping():
        return (
            "gradient_clipping counts the experts' gradients too, which stock leaves out with bf16, a torch optimizer "
            "and no ZeRO; so steps that are clipped differ from stock's"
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
