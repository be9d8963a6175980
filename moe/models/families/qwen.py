"""What the config.json of several Qwen families have in common."""

from moe.models.families.family import Values


def read_window(config: Values) -> Values:
    return {"sliding_window": config.get("sliding_window", 4096) if config.get("use_sliding_window") else None}


def write_window(sizes: Values) -> Values:
    return {"sliding_window": sizes["sliding_window"], "use_sliding_window": sizes["sliding_window"] is not None}


def read_dense_layers(config: Values) -> Values:
    listed, every = config.get("mlp_only_layers") or [], config.get("decoder_sparse_step") or 1
    layers = range(config["num_hidden_layers"])
    return {"mlp_only_layers": sorted({*listed, *(layer for layer in layers if (layer + 1) % every)})}
