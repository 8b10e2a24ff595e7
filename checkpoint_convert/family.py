"""What a model family declares. Each module of `families/` holds one, named FAMILY."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from checkpoint_convert import families
from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.rope import read_rope
from checkpoint_convert.shape import ModelShape
from checkpoint_convert.weights import SCALAR_BIAS_FIELD, Weight, standard_layer

Config = Mapping[str, Any]

COMMON_DEFAULTS: Config = {
    "head_dim": None,
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
COMMON_FIXED: Config = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "is_causal": True}


@dataclass(frozen=True)
class Family:
    """An architecture that Megatron can run: how to read its config.json, and the weight map of its layers."""

    model_type: str
    # Of transformers' classes: `Qwen2` for `Qwen2ForCausalLM`.
    class_prefix: str
    # Is given config.json's fields, with the defaults filled in.
    read_shape: Callable[[Config], ModelShape]
    # What transformers assumes when config.json leaves a field out.
    defaults: Config
    # Fields that change the maths, each with the one value that is implemented.
    fixed: Config = field(default_factory=dict)
    # The weight map of the layer with the given number.
    layer_weights: Callable[[ModelShape, int], list[Weight]] = standard_layer
    # Other spellings of parts of Hugging Face tensor names.
    hf_spellings: Mapping[str, str] = field(default_factory=dict)
    # A user's file and its content, which go with a model to other processes.
    code: tuple[Path, bytes] | None = field(default=None, repr=False)


@cache
def known_families() -> dict[str, Family]:
    """The built-in families, and those that `add_family` has added, by `model_type`."""
    modules = (
        importlib.import_module(f"{families.__name__}.{m.name}") for m in pkgutil.iter_modules(families.__path__)
    )
    return {module.FAMILY.model_type: module.FAMILY for module in modules}


def add_family(path: Path, source: bytes | None = None) -> None:
    """Run a user's file, and make its `FAMILY` known in this process. `source` is its content, if already read."""
    if source and any(family.code == (path, source) for family in known_families().values()):
        return
    names: dict[str, Any] = {"__file__": str(path)}
    try:
        source = source or path.read_bytes()
        exec(compile(source, path, "exec"), names)
    except Exception as error:
        raise CheckpointError(f"cannot load the family in {path}: {type(error).__name__}: {error}") from None
    family = names.get("FAMILY")
    if not isinstance(family, Family):
        raise CheckpointError(f"{path} must set FAMILY to a checkpoint_convert.Family")
    known_families()[family.model_type] = replace(family, code=(path, source))


def size(config: Config, key: str) -> int:
    """The config's field `key`. Raises `CheckpointError` unless it is a positive whole number."""
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise CheckpointError(f"{key} must be a positive whole number, not {value!r}")
    return value


def decoder_shape(config: Config, **particulars: Any) -> ModelShape:
    """A `ModelShape` from the fields of config.json that all families spell as Llama does.

    `particulars` are fields of `ModelShape`, such as `qkv_bias` or `experts`, and take precedence.
    """
    heads = size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads") if config["num_key_value_heads"] else heads
    if heads % kv_heads:
        raise CheckpointError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    size(config, "max_position_embeddings")  # only checked here; `read_rope` reads it
    scalar_head = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    common = {
        "layers": size(config, "num_hidden_layers"),
        "hidden_size": size(config, "hidden_size"),
        "ffn_size": size(config, "intermediate_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": size(config, "head_dim") if config["head_dim"] else config["hidden_size"] // heads,
        "vocab_size": size(config, "vocab_size"),
        "norm_eps": float(config["rms_norm_eps"]),
        "rope": read_rope(config),
        "tied": bool(config["tie_word_embeddings"]) and not scalar_head,
        "scalar_head": scalar_head,
        "head_bias": scalar_head and bool(config.get(SCALAR_BIAS_FIELD)),
        "padding_id": config.get("pad_token_id"),
    }
    return ModelShape(**{**common, **particulars})


def qwen_window(config: Config) -> int | None:
    """The width of a Qwen model's sliding window, or None if the config leaves it off."""
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
