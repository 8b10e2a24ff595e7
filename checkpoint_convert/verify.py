"""Proof that a converted checkpoint holds the same model as its source."""

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from checkpoint_convert.errors import VerificationError
from checkpoint_convert.formats.hf import has_hf_weights
from checkpoint_convert.regions import full, within
from checkpoint_convert.source import Source
from checkpoint_convert.weights import SCALAR_BIAS

# Runs token ids through a checkpoint as a Megatron model, and returns fp32 logits.
MegatronLogits = Callable[[Source, Tensor], Tensor]
_LOGIT_TOLERANCE = 1e-4
_PROBE_LENGTH = 24


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def verify_tensors(source: Source, result: Source, dtype: torch.dtype | None) -> str:
    names = [*source.model.tensor_shapes, *source.carried]
    for name in tqdm(names, desc="verifying", unit=" tensors", disable=None, leave=False):
        if name not in result:
            raise VerificationError(f"{name} is missing from the result")
        expected = source.read(name, dtype)
        # Every rank's copy on both sides: replicas that disagree mean that the layout was misread.
        for side, checkpoint in (("the result", result), ("another copy in the source", source)):
            for piece in checkpoint.pieces(name):
                wanted = expected[within(piece.region, full(expected.shape))]
                if not torch.equal(_bits(piece.load().to(expected.dtype)), _bits(wanted)):
                    raise VerificationError(f"{name} differs between the source and {side}")
    return f"all {len(names)} tensors are bit-equal to the source"


def _transformers_logits(source: Source, tokens: Tensor, rounded_to: torch.dtype | None = None) -> Tensor:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, fields = source.model, dict(source.model.fields)
    quantized = fields.pop("quantization_config", None)
    head = "ForSequenceClassification" if model.shape.scalar_head else "ForCausalLM"
    loader = getattr(transformers, model.family.class_prefix + head)
    # Its grouped experts work only at some sizes.
    options = {
        "config": loader.config_class.from_dict(fields),
        "dtype": torch.float32,
        "experts_implementation": "eager",
    }
    if has_hf_weights(source.folder) and not quantized and rounded_to is None:
        network = loader.from_pretrained(source.folder, **options)
    else:
        tensors = {name: source.read(name, rounded_to).float() for name in model.tensor_shapes}
        network = loader.from_pretrained(None, state_dict=tensors, **options)
    with torch.no_grad():
        hidden = network.model(tokens[None]).last_hidden_state[0]
        outputs = (network.score if model.shape.scalar_head else network.lm_head)(hidden)
    # transformers' scalar head has no bias.
    return outputs + source.read(SCALAR_BIAS, rounded_to).float() if model.shape.head_bias else outputs


def verify_logits(source: Source, result: Source, dtype: torch.dtype | None, megatron: MegatronLogits | None) -> str:
    import psutil

    shape = source.model.shape
    needed = 3 * 4 * sum(torch.Size(size).numel() for size in source.model.tensor_shapes.values())
    if needed > psutil.virtual_memory().available:
        return f"logits were not compared: that needs about {needed / 2**30:.0f} GiB of free memory"
    length = min(_PROBE_LENGTH, shape.context)
    tokens = torch.randint(shape.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    if megatron and not has_hf_weights(result.folder):
        expected, found = _transformers_logits(source, tokens, dtype), megatron(result, tokens)
    elif megatron and not has_hf_weights(source.folder) and dtype is None:
        expected, found = _transformers_logits(result, tokens), megatron(source, tokens)
    else:
        expected, found = _transformers_logits(source, tokens, dtype), _transformers_logits(result, tokens)
    error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not error <= _LOGIT_TOLERANCE:
        raise VerificationError(f"logits differ from transformers' by {error:.1e} of the largest")
    return f"logits are within {error:.1e} of transformers', relative to the largest"
