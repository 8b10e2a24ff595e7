"""Each role's model, from its config.json or from the recipe's own description of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpoint_convert import CheckpointError
from checkpoint_convert.model_config import ModelConfig, parse_model_config, read_json, scaled_model_config
from mindrl.config.schema import Recipe

# What a tokenizer's folder knows, and Megatron's arguments may leave out.
_TOKENIZER_FIELDS = ("vocab_size", "bos_token_id", "eos_token_id")


def model_location(recipe: Recipe, role: str) -> str:
    return getattr(getattr(recipe, role, None), "path", None) or recipe.model.path


def stated_fields(recipe: Recipe, role: str) -> dict[str, Any] | None:
    """The recipe's stand-in for the role's config.json, if it has one."""
    own = getattr(getattr(recipe, role, None), "config", None)
    fields = own or (recipe.model.config if model_location(recipe, role) == recipe.model.path else None)
    beside_tokenizer = Path(recipe.model.tokenizer or recipe.model.path).expanduser() / "config.json"
    if not fields or not beside_tokenizer.is_file():
        return fields
    return {**{key: value for key, value in read_json(beside_tokenizer).items() if key in _TOKENIZER_FIELDS}, **fields}


def parse_role_model(recipe: Recipe, role: str, fields: Mapping[str, Any], origin: object) -> ModelConfig:
    follows_policy = role == "reference" or model_location(recipe, role) == recipe.model.path
    scaling = recipe.model.rope_scaling if follows_policy else None
    try:
        return scaled_model_config(fields, scaling)
    except CheckpointError as error:
        raise CheckpointError(f"{origin}{' with model.rope_scaling' if scaling else ''}: {error}") from None


def with_head(model: ModelConfig, scalar: bool) -> ModelConfig:
    kind = "ForSequenceClassification" if scalar else "ForCausalLM"
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}} if scalar else {}
    return parse_model_config({**model.fields, "architectures": [model.family.class_prefix + kind], **labels})
