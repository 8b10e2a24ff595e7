"""A model's config.json, checked and joined with its family."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoint_convert import weights
from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.family import COMMON_DEFAULTS, COMMON_FIXED, Config, Family, add_family, known_families
from checkpoint_convert.rope import with_rope_scaling
from checkpoint_convert.shape import ModelShape


@dataclass(frozen=True)
class ModelConfig:
    fields: Config
    family: Family
    shape: ModelShape

    @property
    def has_family(self) -> bool:
        """Whether a weight map brings it to Megatron. Otherwise only transformers describes it, and FSDP2 runs it."""
        return True

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every Hugging Face tensor of the model, in the order of the forward pass."""
        return {name: part.shape for name, part, _ in self._parts()}

    @cached_property
    def fp32_tensors(self) -> frozenset[str]:
        return frozenset(name for name, _, weight in self._parts() if weight.always_fp32)

    def own_name(self, stored: str) -> str | None:
        """A stored tensor's name in `tensor_shapes`, or None for one that is spare."""
        for other, usual in self.family.hf_spellings.items():
            stored = stored.replace(other, usual)
        return stored

    def _parts(self) -> Iterator[tuple[str, weights.Part, weights.Weight]]:
        shape = self.shape
        listed = [("", weights.embedding(shape))]
        for layer in range(shape.layers):
            listed += [(f"model.layers.{layer}.", weight) for weight in self.family.layer_weights(shape, layer)]
        listed += [("", weight) for weight in (weights.final_norm(shape), *weights.head(shape))]
        for prefix, weight in listed:
            for expert in range(shape.experts.count if shape.experts and weight.per_expert else 1):
                for part in weight.parts:
                    yield prefix + part.name.format(expert=expert), part, weight

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.fields, self.family.code)


def _unpickle(fields: Config, code: tuple[Path, bytes] | None) -> ModelConfig:
    if code:
        add_family(*code)
    return parse_model_config(fields)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def read_model_config(folder: Path, rope_scaling: Mapping[str, Any] | None = None) -> ModelConfig:
    path = folder / "config.json"
    fields = read_json(path)
    try:
        return scaled_model_config(fields, rope_scaling)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None


def scaled_model_config(fields: Config, rope_scaling: Mapping[str, Any] | None) -> ModelConfig:
    if not rope_scaling:
        return parse_model_config(fields)
    model = parse_model_config(with_rope_scaling(fields, rope_scaling))
    # transformers' YaRN fails on the null head_dim that it saves for Mixtral.
    explicit = (
        {"head_dim": model.shape.head_size} if fields.get("head_dim", 0) is None and not model.shape.latent else {}
    )
    return replace(model, fields={**model.fields, **explicit})


def parse_model_config(fields: Config) -> ModelConfig:
    families = known_families()
    family = families.get(str(fields.get("model_type")))
    if family is None:
        raise CheckpointError(
            f"the architecture {fields.get('model_type')!r} is not supported; model_type must be one of "
            + ", ".join(sorted(families))
        )
    _check_head(fields, family)
    _check_quantization(fields)
    for key, value in {**COMMON_FIXED, **family.fixed}.items():
        if fields.get(key) not in (None, value):
            raise CheckpointError(
                f"{key} = {fields[key]!r} is not implemented for {family.model_type}; only {value!r} is"
            )
    try:
        shape = family.read_shape({**COMMON_DEFAULTS, **family.defaults, **fields})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"a field has the wrong type: {error}") from None
    return ModelConfig(fields, family, shape)


def head_fields(family: Family, scalar: bool) -> dict[str, Any]:
    """The fields of config.json that choose a scalar head or a language head."""
    if not scalar:
        return {"architectures": [f"{family.class_prefix}ForCausalLM"]}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {"architectures": [f"{family.class_prefix}ForSequenceClassification"], **labels}


def _check_head(fields: Config, family: Family) -> None:
    causal, scalar = f"{family.class_prefix}ForCausalLM", f"{family.class_prefix}ForSequenceClassification"
    for name in fields.get("architectures") or ():
        # Early Llama configs spell it LLaMA.
        if str(name).lower() not in (causal.lower(), scalar.lower()):
            raise CheckpointError(f"the architecture {name!r} is not supported; use {causal} or {scalar}")
        labels = fields.get("num_labels") or len(fields.get("id2label") or "01")
        if name == scalar and labels != 1:
            raise CheckpointError(f"num_labels is {labels}; a scalar head has 1")


def _check_quantization(fields: Config) -> None:
    method = (fields.get("quantization_config") or {}).get("quant_method", "fp8")
    if method != "fp8":
        raise CheckpointError(f"quantization_config with quant_method {method!r} is not supported; only fp8 is")
