"""The config.json from which vLLM or SGLang starts.

It spells out what the trainer computes, since the engines' defaults differ from transformers' and from each other's.
"""

from typing import Any

from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.rope import without_engines_fields
from checkpoint_convert.shape import ModelShape
from mindrl.errors import InputError
from mindrl.models.rope import amplitude, yarn_gain

_ORIGINAL = "original_max_position_embeddings"


def _yarn_parameters(shape: ModelShape) -> dict[str, Any]:
    rope = shape.rope
    parameters: dict[str, Any] = {
        _ORIGINAL: rope.original_context,
        "beta_fast": rope.beta_fast or 32.0,
        "beta_slow": rope.beta_slow or 1.0,
        "truncate": bool(rope.truncate),  # vllm-ascend defaults to false
    }
    engines_amplitude = yarn_gain(rope.factor)
    if shape.latent and rope.mscale_all_dim:
        parameters |= {"mscale": rope.mscale or 1.0, "mscale_all_dim": rope.mscale_all_dim}
        engines_amplitude = yarn_gain(rope.factor, parameters["mscale"]) / yarn_gain(rope.factor, rope.mscale_all_dim)
    if amplitude(rope) != engines_amplitude:
        # transformers takes the amplitude itself. The engines ignore that key, and take a multiplier of their own.
        parameters |= {"attention_factor": amplitude(rope), "attn_factor": amplitude(rope) / engines_amplitude}
    return parameters


def _rope_fields(shape: ModelShape) -> dict[str, Any]:
    rope = shape.rope
    parameters: dict[str, Any] = {"rope_type": rope.kind, "rope_theta": rope.base}
    fields: dict[str, Any] = {"rope_parameters": parameters}
    if rope.kind != "default":
        parameters["factor"] = float(rope.factor)  # the engines' linear scaling fails on an int
    if rope.kind == "llama3":
        parameters[_ORIGINAL] = rope.original_context
        parameters |= {"low_freq_factor": rope.low_freq_factor, "high_freq_factor": rope.high_freq_factor}
    if rope.kind == "yarn":
        parameters |= _yarn_parameters(shape)
        fields["max_position_embeddings"] = rope.context  # SGLang takes it as the length after scaling
    return fields


def _check_latent_rope(shape: ModelShape, engine: str) -> None:
    """Refuse the rope settings that an engine would silently ignore in a model with MLA."""
    if not shape.latent:
        return
    if shape.rope.kind not in ("default", "yarn"):
        setting = f"the rope type {shape.rope.kind}"
    elif not shape.rope.truncate:
        setting = "YaRN with truncate false"
    elif engine == "vllm" and not shape.latent.interleaved_rope:
        setting = "rope_interleave false"
    else:
        return
    raise InputError(
        f"{engine} does not implement {setting} for latent attention, and would sample from another model; "
        "use rollout.engine=native"
    )


def _family_fields(model: ModelConfig) -> dict[str, Any]:
    """The config of a model that has a family, with its rope settings written out from its shape."""
    fields = dict(model.fields)
    # transformers saves neither, and without them vLLM routes DeepSeek-V3 by softmax and has no bias.
    for name in ("scoring_func", "topk_method"):
        if name in model.family.fixed:
            fields[name] = model.family.fixed[name]
    for name in ("rope_scaling", "rope_theta", _ORIGINAL):
        fields.pop(name, None)
    if model.shape.window:
        # No sequence is longer than the window, and vLLM refuses a Qwen that has it in some layers only.
        fields |= {"sliding_window": None, "use_sliding_window": False}
        fields.pop("layer_types", None)
    return fields | _rope_fields(model.shape)


def _other_fields(model: ModelConfig) -> dict[str, Any]:
    """The config of a model that only transformers describes."""
    fields, _ = without_engines_fields(model.fields)
    for name in ("rope_scaling", "rope_parameters"):
        rope = fields.get(name) or {}
        if rope.get("rope_type", rope.get("type")) == "yarn":
            fields[name] = {"truncate": True, **rope}
    return fields


def engine_config(model: ModelConfig, dtype: str, engine: str) -> dict[str, Any]:
    """The fields of the config.json that makes `engine`, `vllm` or `sglang`, compute the trainer's model.

    It names no remote code and no quantization. A model that the engine would compute differently is an `InputError`.
    """
    if model.has_family:
        _check_latent_rope(model.shape, engine)
        fields = _family_fields(model)
    else:
        fields = _other_fields(model)
    for name in ("auto_map", "quantization_config"):
        fields.pop(name, None)
    return fields | {"dtype": dtype, "torch_dtype": dtype}
