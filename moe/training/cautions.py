"""Keys of a config that have no effect beside its other keys. Earlier releases took them, so they are not refused."""

from moe.training.config import Config, Model, Validation


def unused_keys(config: Config) -> list[str]:
    """A warning for each."""
    model, train, validation = config.model, config.train, config.validation
    warnings = []
    means_experts = model.family.spellings.get("moe_intermediate_size") == "intermediate_size"  # In its config.json.
    if means_experts and model.pretrained is None and train.init_from is None:
        has_dense_layers = len(model.moe_layers) < model.num_hidden_layers
        harmless = (Model.model_fields["intermediate_size"].default, model.moe_intermediate_size)
        if not has_dense_layers and model.intermediate_size not in harmless:
            warnings.append(
                "model.intermediate_size is unused, since no layer is dense; an expert's width is "
                "model.moe_intermediate_size in every family"
            )
    if model.normalises and not model.norm_topk_prob and "norm_topk_prob" in model.model_fields_set:
        warnings.append(f"model.norm_topk_prob is unused, since a {model.model_type} model always normalises")
    if train.schedule == "constant" and train.min_lr_ratio:
        warnings.append("train.min_lr_ratio is unused, since train.schedule is constant")
    if train.warmup_steps > train.steps:
        warnings.append(f"train.warmup_steps is beyond the last step, {train.steps}, so train.lr is never reached")
    if not validation.every and validation != Validation():
        warnings.append("the validation section is unused; set validation.every, the steps between validations")
    return warnings + _idle_degrees(config)


def _idle_degrees(config: Config) -> list[str]:
    model, tp, degrees, warnings = config.model, config.parallel.tp, config.parallel.degrees, []
    has_mlps = len(model.moe_layers) < model.num_hidden_layers or model.shared_expert_intermediate_size
    if degrees.mlp not in (None, tp) and not has_mlps:
        warnings.append("parallel.degrees.mlp is unused, since the model has no dense MLP or shared expert")
    if config.train.micro_batch % (groups := tp // (degrees.attention or tp)):
        warnings.append(
            f"parallel.degrees.attention makes {groups} groups that take whole sequences, so some wait in each pass; "
            f"make train.micro_batch a multiple of {groups}"
        )
    return warnings
