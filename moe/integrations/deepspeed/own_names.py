"""What a checkpoint must record for an export to give back the model that the script built."""

import json
import sys
from typing import Any

from deepspeed.moe.fused_expert_layout import classify_fused_gate_up_layout
from torch import nn

from moe.integrations.deepspeed.experts import AdoptedExperts, ModuleExperts
from nonuniform.checkpoint.state_dict import EXPORT, UNIT, Description, Entry

_CORRECTION = "e_score_correction_bias"


def export_metadata(model: nn.Module) -> dict[str, Any]:
    """For `Job(metadata=...)`, once the experts have been adopted."""
    whole, restorable = Description(), True
    for path, module in model.named_modules():
        if isinstance(module, ModuleExperts):
            module.name = path
            for key, name in module.stock_keys(UNIT).items():
                whole.entries[key] = Entry(parts=[f"{path}.{name}"], shape=list(module.shapes[name]))
        if (block := getattr(module, "own_names", None)) is not None:
            whole.entries |= block.entries
            whole.lacking += block.lacking
        elif isinstance(getattr(module, "experts", None), AdoptedExperts):
            restorable = False  # `from_pretrained` would not build this layer.
    transformers = sys.modules.get("transformers")
    if restorable and transformers is not None and isinstance(model, transformers.PreTrainedModel):
        whole.files, whole.omitted = _config_files(model), _tied_keys(model)
    return {EXPORT: whole.model_dump(exclude_defaults=True)}


def describe_block(model: nn.Module, spec: Any) -> Description:
    """How the keys of a MoE block follow from the AutoEP layer that is about to replace it."""
    path = spec.moe_module_name
    tensors = model.get_submodule(path).state_dict(keep_vars=True)
    shapes = {key: list(getattr(value, "ds_shape", value.shape)) for key, value in tensors.items()}
    owner = spec.router_name if spec.e_score_correction_bias_path is None else spec.e_score_correction_bias_path
    renamed = {
        f"{spec.router_name}.weight": "router.gate.weight",
        f"{owner}.{_CORRECTION}".lstrip("."): f"router.{_CORRECTION}",
    }
    if spec.gate_bias:
        renamed[f"{spec.router_name}.bias"] = "router.gate.bias"
    kept = {spec.shared_experts_gate_name: "shared_experts_gate"}
    if spec.has_shared_experts:
        kept[spec.shared_experts_name] = "shared_experts"
    for key in shapes:
        child, _, rest = key.partition(".")
        if child in kept:
            renamed[key] = f"{kept[child]}.{rest}"
    entries = {key: Entry(parts=[name], shape=shapes[key]) for key, name in renamed.items() if key in shapes}
    entries |= _expert_entries(spec, shapes)
    covered = {key.replace(UNIT, str(expert)) for key in entries for expert in range(spec.num_experts)}
    for entry in entries.values():
        entry.parts = [f"{path}.{name}" for name in entry.parts]
    return Description(
        entries={f"{path}.{key}": entry for key, entry in entries.items()},
        lacking=[f"{path}.{key}" for key in shapes if key not in covered],
    )


def _expert_entries(spec: Any, shapes: dict[str, list[int]]) -> dict[str, Entry]:
    sources = {spec.expert_w1_name: ["w1"], spec.expert_w2_name: ["w2"]}
    sources.setdefault(spec.expert_w3_name or spec.expert_w1_name, []).append("w3")
    stacked = spec.expert_storage == "fused_3d"
    transposed = False
    if stacked and spec.expert_w3_name is None:
        gate_up, down = (tuple(shapes[f"{spec.experts_name}.{name}"]) for name in sources)
        layout = classify_fused_gate_up_layout(gate_up, down)
        transposed = layout is not None and layout.needs_transpose
    entries = {}
    for name, parts in sources.items():
        key = f"{spec.experts_name}.{name}" if stacked else f"{spec.experts_name}.{UNIT}.{name}"
        if key.replace(UNIT, "0") not in shapes:
            key += ".weight"
        shape = shapes[key.replace(UNIT, "0")]
        entries[key] = Entry(parts=[f"experts.{part}" for part in parts], shape=shape, transposed=transposed)
    return entries


def _config_files(model: Any) -> dict[str, str]:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    files = {"config.json": json.dumps(config)}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _tied_keys(model: Any) -> list[str]:
    """Those that `from_pretrained` fills in from another key."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    return [key for key, source in tied.items() if tensors.get(key) is tensors.get(source)]
