"""What a simulation took for granted, in words."""

from nonuniform.partition.hardware import Hardware
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.simulator import Simulation
from nonuniform.simulator.study import Failures, Study


def describe_setting(study: Study, hardware: Hardware) -> dict[str, str]:
    """By topic: what holds whatever the layout."""
    model, train, recovery = study.model, study.train, study.recovery
    inside, across = (hardware.links[tier, "all_reduce"].bandwidth / 1e9 for tier in ("inside", "across"))
    experts = f", {model.experts.number} equally busy experts" if model.moe_layers else ", dense"
    topics = {
        "model": f"{model.parameters / 1e6:,.0f} million parameters{experts}; {train.global_batch:,} "
        f"sequences of {study.data.seq_len:,} a step, {train.micro_batch} a pass; {train.dtype}, "
        f"gradients in {train.gradient_bytes} bytes",
        "cluster": f"{study.cluster.gpus:,} x {hardware.name} in domains of {hardware.domain}; each GPU reaches "
        f"{hardware.flops / 1e12:,.4g} TFLOP/s, {inside:,.4g} GB/s inside its domain and {across:,.4g} across, "
        f"and has {hardware.memory / 1e9:,.4g} GB",
        "failures": _describe_failures(study.failures),
    }
    if study.failures.failed_fraction is None:
        topics["stalls"] = (
            f"a restart takes {recovery.restart_seconds:g} s and loses the work since a checkpoint, one every "
            f"{recovery.checkpoint_seconds:g} s; a live regroup takes {recovery.regroup_seconds:g} s at each "
            "failure and each repair, twice that with repacking. These times are assumed, not measured"
        )
    return topics


def describe_simulation(cost: CostModel, simulation: Simulation) -> dict[str, str]:
    study, layout, power = cost.study, cost.study.parallel, cost.study.power
    topics = describe_setting(study, cost.hardware)
    if (history := simulation.history) is not None:
        topics["failures"] += f": {len(history.within(history.starts)):,} interruptions in {history.days:g} days"
    topics["failures"] += (
        f". Over {len(simulation.failed)} sampled states, {simulation.failed.mean():.2%} of GPUs are down, "
        f"at most {simulation.failed.max():.2%}"
    )
    unused = study.cluster.gpus - study.gpus
    lacks = ", ".join(layout.beyond_trainer)
    return topics | {
        "layout": f"dp {study.dp:,} x pp {layout.pp} x tp {layout.tp}"
        + (f", ep {layout.width}" if study.model.moe_layers else "")
        + (", sharded optimizer" if layout.shard_optimizer else "")
        + (", FSDP" if layout.fsdp else "")
        + (", one copy of the state" if layout.state_copies == 1 else "")
        + "".join(f", {part} at degree {degree}" for part, degree in layout.degrees if degree not in (None, layout.tp))
        + (", no lending" if not layout.lend_tokens else "")
        + (", recomputation" if study.train.recompute else "")
        + (f", {unused:,} GPUs left over" if unused else "")
        + f"; {study.train.global_batch / study.dp:.3g} sequences per replica; a healthy step takes "
        f"{cost.healthy.total:.3g} s and {cost.healthy_memory / 1e9:.3g} GB"
        + (f". The trainer can run this layout, but lacks {lacks}" if lacks else ""),
        "boost": f"up to {power.max_power:g}x power for a GPU and {power.domain_budget:g}x for a domain; "
        f"speed goes as power^{power.speed_exponent:g}",
        "spares": f"{simulation.spare_gpus:,} more GPUs, which count against that policy's goodput",
    }


def _describe_failures(failures: Failures) -> str:
    radius = f"{failures.gpus_per_failure} GPU{'s' * (failures.gpus_per_failure > 1)}"
    if failures.failed_fraction is not None:
        return f"a fixed {failures.failed_fraction:.2%} of GPUs, {radius} at a time, at random; no stalls"
    if failures.trace is not None:
        nodes = failures.trace_nodes or "those that appear (see failures.trace_nodes)"
        return (
            f"{failures.trace}, repeated at random offsets to cover the cluster; nodes watched: {nodes}; "
            f"a fault takes {radius} of a node's {failures.node_gpus}"
        )
    shortest, longest = failures.hardware_repair_days
    return (
        f"{failures.per_gpu_day * 1000:.3g} per 1,000 GPUs and day, each taking {radius}; "
        f"{failures.hardware_share:.0%} need {shortest:g} to {longest:g} days to repair, "
        f"the rest {failures.software_repair_hours:g} h"
    )
