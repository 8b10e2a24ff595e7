"""A model cut to its first layers, with every kind of layer among them."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from checkpoint_convert.any_model import build_empty, describe
from checkpoint_convert.model_config import ModelConfig, parse_model_config
from mindrl.errors import InputError

_IN_A_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
# The cut model is not quantized, and has no MTP layers.
_LEFT_OUT = ("quantization_config", "num_nextn_predict_layers")


def with_fields(model: ModelConfig, fields: dict[str, Any]) -> ModelConfig:
    """The model that `fields` describe, as a config.json would, read in the same way as `model` was."""
    return parse_model_config(fields) if model.has_family else describe(fields, vars(model)["code"])


def _transformers_config(model: ModelConfig) -> Any:
    return build_empty(model.fields, vars(model)["code"]).config


def layer_kinds(model: ModelConfig) -> list[Hashable]:
    """A key for each layer of the model. Layers with equal keys have the same tensors, and attend in the same way."""
    tensors = defaultdict(set)
    for name, shape in model.tensor_shapes.items():
        if found := _IN_A_LAYER.fullmatch(name):
            tensors[int(found[2])].add((found[3], shape))
    types = None if model.has_family else getattr(_transformers_config(model), "layer_types", None)
    return [(frozenset(tensors[layer]), types and types[layer]) for layer in range(model.shape.layers)]


def cut_model(real: ModelConfig, fewest_layers: int) -> ModelConfig:
    """The model's first layers: enough to hold one of every kind, and `fewest_layers` if it has so many."""
    kinds = layer_kinds(real)
    depths_needed = [kinds.index(kind) + 1 for kind in set(kinds)]
    depth = min(max(fewest_layers, *depths_needed), len(kinds))
    fields = {key: value for key, value in real.fields.items() if key not in _LEFT_OUT}
    for key, value in fields.items():
        if key == "mlp_only_layers" and value:
            fields[key] = [layer for layer in value if layer < depth]
        elif isinstance(value, list) and len(value) == len(kinds) and key not in ("architectures", "eos_token_id"):
            fields[key] = value[:depth]
    spellings = {} if real.has_family else _transformers_config(real).attribute_map
    cut = with_fields(real, {**fields, spellings.get("num_hidden_layers", "num_hidden_layers"): depth})
    if cut.shape.layers != depth:
        raise InputError(f"{real.family.model_type} does not state its depth as num_hidden_layers, so it cannot be cut")
    return cut
