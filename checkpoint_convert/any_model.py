"""A model that has no family here, described by building it in transformers without its weights."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.family import Config, Family, decoder_shape
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.rope import Rope
from checkpoint_convert.shape import Experts, ModelShape
from checkpoint_convert.weights import SCALAR_BIAS_FIELD

_UNBOUNDED = 2**24


class Stored(NamedTuple):
    """A stored tensor, and where it lies in a tensor of the running model."""

    name: str
    shape: tuple[int, ...]
    # For stacked experts: which one, and its first row there.
    expert: int | None = None
    first_row: int = 0


@dataclass(frozen=True)
class ListedModel(ModelConfig):
    """A model whose tensors are listed by name, where a family's follow from its weight map.

    Its `shape` is rough, and serves memory budgets and counts only.
    """

    listed: Mapping[str, tuple[int, ...]]
    in_fp32: frozenset[str] = frozenset()
    # Each linear layer's weight, and whether it is stored as [inputs, outputs].
    linears: Mapping[str, bool] | None = None
    # Old checkpoints leave this out of their names.
    prefix: str = ""
    # Patterns of stored tensors that the model computes, or that are tied to another.
    spare: tuple[str, ...] = ()
    # Where its own Python files are, if it has some and they are trusted.
    code: Path | None = None

    @property
    def has_family(self) -> bool:
        return False

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.listed  # type: ignore[return-value]

    @property
    def fp32_tensors(self) -> frozenset[str]:
        return self.in_fp32

    def own_name(self, stored: str) -> str | None:
        names = (stored, f"{self.prefix}.{stored}")
        for name in names:
            if name in self.listed:
                return name
        is_spare = any(re.search(pattern, name) for pattern in self.spare for name in names)
        return None if is_spare else stored

    def __reduce__(self) -> tuple[Any, ...]:
        return ListedModel, tuple(getattr(self, name) for name in self.__dataclass_fields__)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Put new parameters on the meta device. Buffers stay real, since no checkpoint holds those that are computed."""
    register = torch.nn.Module.register_parameter

    def on_meta(module: torch.nn.Module, name: str, parameter: Any) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    with mock.patch.object(torch.nn.Module, "register_parameter", on_meta):
        yield


def build_empty(fields: Config, code: Path | None = None) -> Any:
    """The transformers model that config.json's `fields` describe, in fp32 and eval mode, with meta parameters.

    `code` is the folder of the model's own Python files, if they are trusted. Raises `CheckpointError` if transformers
    cannot build it.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    scalar = any(str(name).endswith("ForSequenceClassification") for name in fields.get("architectures") or ())
    auto = transformers.AutoModelForSequenceClassification if scalar else transformers.AutoModelForCausalLM
    trusted = {"trust_remote_code": True} if code and fields.get("auto_map") else {}
    if not trusted and fields.get("model_type") not in transformers.CONFIG_MAPPING:
        advice = "upgrade transformers"
        if fields.get("auto_map"):
            advice = "set model.trust_remote_code, or for convert --trust-remote-code"
        raise CheckpointError(f"transformers does not know the architecture {fields.get('model_type')!r}; {advice}")
    try:
        if trusted:
            config = type(transformers.AutoConfig.from_pretrained(code, **trusted))(**fields)
            config.name_or_path = str(code)
        else:
            config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        with _parameters_on_meta():
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=bool(trusted)).eval()
            if scalar and fields.get(SCALAR_BIAS_FIELD):
                model.score.bias = torch.nn.Parameter(torch.zeros(1))
            return model
    except Exception as error:  # transformers raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"transformers cannot build it as {auto.__name__}: {reason}") from None


def _in_storage(model: Any, name: str, shape: tuple[int, ...]) -> list[Stored]:
    """The stored tensors that fill one tensor of the running model.

    There is one, or for stacked experts of [experts, outputs, inputs], one for each expert and projection.
    """
    from transformers.core_model_loading import revert_weight_conversion

    try:
        reverted = revert_weight_conversion(model, {name: torch.empty(shape, device="meta")})
        found = {key: tuple(tensor.shape) for key, tensor in reverted.items()}
    except Exception:  # a conversion that joins several tensors
        found = {}
    if list(found.values()) == [shape]:
        return [Stored(next(iter(found)), shape)]
    parts = len(found) // shape[0]
    if len(shape) != 3 or not parts or set(found.values()) != {(shape[1] // parts, shape[2])}:
        raise CheckpointError(f"transformers rearranges {name} as it loads it, in a way that mindrl cannot follow")
    # By expert; and the gate before the up projection, in the spellings gate_proj and up_proj, or w1 and w3.
    ordered = sorted(found, key=lambda key: [int(word) if word.isdigit() else word for word in key.split(".")])
    stored = []
    for index, key in enumerate(ordered):
        expert, projection = divmod(index, parts)
        stored.append(Stored(key, found[key], expert, first_row=projection * found[key][0]))
    return stored


def storage_map(model: Any) -> dict[str, list[Stored]]:
    """For each tensor of the running model, tied ones once, the stored tensors that fill it."""
    seen = set()
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and tensor.is_floating_point():
            seen.add(id(tensor))
            found[name] = _in_storage(model, name, tuple(tensor.shape))
    return found


def decoder_layers_of(model: Any) -> list[torch.nn.Module]:
    """A transformers model's decoder layers, taken to be the `ModuleList` with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def stacked_experts(model: Any) -> dict[str, Any]:
    """By name, the modules that hold all of a layer's experts in 3-D tensors, with the expert first."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") and any(p.dim() == 3 for p in module.parameters(recurse=False))
    }


def _rough_shape(model: Any, scalar_head: bool) -> ModelShape:
    """Sizes read from whichever of the usual fields the config has. They are not enough to compute the model."""
    config = model.config.get_text_config()

    def first(names: str, default: int) -> int:
        for name in names.split():
            value = getattr(config, name, None)
            if type(value) is int:
                return value
        return default

    vocab_size, hidden = model.get_input_embeddings().weight.shape
    heads = first("num_attention_heads", 1)
    layers = first("num_hidden_layers", 1)
    context = first("max_position_embeddings max_seq_len", _UNBOUNDED)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond it, the rotation of every token depends on the longest sample in its micro-batch.
        context = rope.get("original_max_position_embeddings", context)
    experts = None
    if stacked := list(stacked_experts(model).values()):
        count = len(next(stacked[0].parameters()))
        experts = Experts(count, per_token=first("num_experts_per_tok", 1), ffn_size=0, layers=frozenset(range(layers)))
    return ModelShape(
        layers=layers,
        hidden_size=hidden,
        ffn_size=first("intermediate_size", 4 * hidden),
        heads=heads,
        kv_heads=first("num_key_value_heads", heads),
        head_size=first("head_dim", hidden // heads),
        vocab_size=vocab_size,
        norm_eps=0.0,
        rope=Rope("default", base=1.0, context=context, original_context=context),
        tied=False,
        scalar_head=scalar_head,
        padding_id=getattr(config, "pad_token_id", None),
        experts=experts,
    )


def describe(fields: Config, code: Path | None) -> ListedModel:
    """List the tensors and linear layers of the model of config.json's `fields`. `code` is as in `build_empty`."""
    from transformers.pytorch_utils import Conv1D

    if fields.get("quantization_config"):
        raise CheckpointError("quantization_config is not supported for this architecture; use unquantised weights")
    model = build_empty(fields, code)
    stored = storage_map(model)
    class_name = type(model).__name__
    scalar_head = class_name.endswith("ForSequenceClassification")
    if scalar_head and model.config.num_labels != 1:
        raise CheckpointError(f"num_labels is {model.config.num_labels}; a scalar head has 1")
    head = model.get_output_embeddings()
    parameters = dict(model.named_parameters())
    linears = {
        stored[f"{name}.weight"][0].name: isinstance(module, Conv1D)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and f"{name}.weight" in stored
    }
    all_stored = [one for parts in stored.values() for one in parts]
    linears |= {one.name: False for one in all_stored if one.expert is not None}
    unstored = {*model.state_dict(), *dict(model.named_buffers())} - stored.keys()
    class_prefix = re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", class_name)
    return ListedModel(
        fields,
        Family(str(fields.get("model_type")), class_prefix, decoder_shape, defaults={}),
        _rough_shape(model, scalar_head),
        listed={one.name: one.shape for one in all_stored},
        in_fp32=frozenset(parts[0].name for name, parts in stored.items() if name not in parameters),
        linears=linears,
        prefix=model.base_model_prefix,
        spare=(
            *(f"^{re.escape(name)}$" for name in unstored),
            *(model._keys_to_ignore_on_load_unexpected or ()),
            r"\.masked_bias$",
        ),
        code=code,
    )
