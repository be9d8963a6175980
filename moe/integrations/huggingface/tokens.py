"""The tokenizer and the stop tokens of an exported model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from moe.data.tokenizer import HuggingFaceTokenizer, auto_tokenizer
from moe.integrations.huggingface.folder import CONFIG, GENERATION
from nonuniform.errors import InputError

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_tokenizer(source: HuggingFaceTokenizer, folder: Path) -> list[str]:
    """Copy a run's tokenizer beside the model in `folder`, for `AutoTokenizer` to give its ids. Returns warnings."""
    source.save(folder)
    trained = tokenizers.Tokenizer.from_file(str(folder / _TOKENIZER))
    config = _read(folder / _TOKENIZER_CONFIG)
    end = None if source.end_token is None else trained.get_added_tokens_decoder().get(source.end_token)
    if end is not None and not config.get("eos_token"):
        _write(folder / _TOKENIZER_CONFIG, config := config | {"eos_token": end.content})
    if "tokenizer_class" in config and _loads_as(folder, trained):
        return []
    # The class of the model's family would keep the vocabulary, and split the text by rules of its own.
    _write(folder / _TOKENIZER_CONFIG, config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    if _loads_as(folder, trained):
        return []
    return [f"AutoTokenizer may give other ids than the run had; load {_TOKENIZER} with `tokenizers.Tokenizer`"]


def write_stop_tokens(
    folder: Path, generation: dict[str, Any] | None, end_token: int | None, trained: Sequence[int] = ()
) -> list[str]:
    """Keep a pretrained model's `generation` config, and give `end_token` to a model without one. Returns warnings.

    The tokens in `trained` ended the run's completions or assistant's turns, so generation stops at those too.
    """
    config = _read(folder / CONFIG)
    if generation is None:
        generation = {key: config[key] for key in _SPECIAL_IDS if config.get(key) is not None}
    if generation.get("eos_token_id") is None:
        named = config["eos_token_id"]
        generation = generation | {"eos_token_id": end_token if named is None else named}
    stops = generation["eos_token_id"]
    if missing := [token for token in trained if token not in _listed(stops)]:
        stops = _listed(stops) + missing
        generation = generation | {"eos_token_id": stops}
    if config["eos_token_id"] is None:
        _write(folder / CONFIG, config | {"eos_token_id": stops})
    _write(folder / GENERATION, generation)
    if end_token is None or trained or end_token in _listed(stops):
        return []
    return [f"the run's documents end with token {end_token}, but {GENERATION} keeps the model's eos_token_id, {stops}"]


def _listed(stops: int | list[int] | None) -> list[int]:
    return [stops] if isinstance(stops, int) else list(stops or ())


def _loads_as(folder: Path, trained: tokenizers.Tokenizer) -> bool:
    try:
        return _rules(auto_tokenizer(folder, str(folder)).backend_tokenizer) == _rules(trained)
    except InputError:
        return False


def _rules(tokenizer: tokenizers.Tokenizer) -> list[Any]:
    """All that decides a text's ids."""
    parts = json.loads(tokenizer.to_str())
    added = [token | {"special": None} for token in parts["added_tokens"]]
    return [parts["normalizer"], parts["pre_tokenizer"], parts["model"], added]


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _write(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2, sort_keys=True))
