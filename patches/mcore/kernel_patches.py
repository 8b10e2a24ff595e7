"""The patches that lead Megatron's own layers to a device's kernels. A call that no kernel covers goes on as it was."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patches.devices.device import Device
from patches.mcore.patch import Devices, Patch
from patches.operators.angles import Angles
from patches.operators.segment_tree import SegmentTree
from patches.operators.sequence_parallel import GatherThenLinear, LinearThenScatter

Function = Callable[..., Any]


def _with_kernel(operator: str) -> Devices:
    return Devices(f"devices with a kernel for {operator}", lambda device: operator in device.kernels)


def _shortcut(short: Function) -> Callable[[Function, Device], Function]:
    """A patch's replacement that tries `short` first, and calls the original if that returns None.

    `short` takes the device and some of the original's arguments, by the same names. It is tried only while all other
    arguments have their defaults.
    """
    taken = list(inspect.signature(short).parameters)[1:]

    def replacement(original: Function, device: Device) -> Function:
        signature = inspect.signature(original)

        def is_default(name: str, value: Any) -> bool:
            default = signature.parameters[name].default
            return value is default or (value is False and default is None)

        def function(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            if all(name in taken or is_default(name, value) for name, value in given.items()):
                result = short(device, **{name: given[name] for name in taken if name in given})
                if result is not None:
                    return result
            return original(*args, **kwargs)

        return function

    return replacement


def _swiglu(device: Device, input: Tensor, bias: Tensor | None) -> Tensor:
    return device.swiglu(input if bias is None else input + bias)


def _rotate(device: Device, t: Tensor, freqs: Tensor, mscale: float = 1.0) -> Tensor | None:
    if t.dim() != 4 or freqs.shape != (len(t), 1, 1, t.shape[3]) or freqs.requires_grad:
        return None
    angles = Angles(freqs[:, 0, 0, : t.shape[3] // 2].float(), mscale, t.dtype)
    return device.rotate(t.flatten(1, 2), angles).unflatten(1, t.shape[1:3])


class _RMSNorm(torch.nn.RMSNorm):
    """torch's RMSNorm module, computed by a device's operator."""

    operator: Function

    def forward(self, x: Tensor) -> Tensor:
        return self.operator(x, self.weight, self.eps)


def _new_norm(original: Function, device: Device) -> Any:
    def create(cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *args: Any, **kwargs: Any) -> Any:
        if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
            return original(cls, config, hidden_size, eps, *args, **kwargs)
        norm = _RMSNorm(hidden_size, eps)
        norm.operator = device.rms_norm
        vars(norm.weight).update(sequence_parallel=config.sequence_parallel)
        return norm

    return staticmethod(create)


@lru_cache(maxsize=4)
def _equal_sequences(count: int, length: int, device: torch.device) -> SegmentTree:
    """A batch of `count` unrelated sequences of one length, laid end to end."""
    return SegmentTree(np.repeat(np.arange(1, count + 1) * length, length), device)


def _is_causal(mask: Tensor) -> bool:
    """Whether an attention mask is the causal one. The answer is kept on the mask, since it costs a host sync."""
    checked_version, is_causal = vars(mask).get("causal_at", (None, False))
    if checked_version != mask._version:
        is_causal = torch.equal(mask, torch.ones_like(mask).triu(1))
        vars(mask)["causal_at"] = mask._version, is_causal
    return is_causal


def _attend(
    device: Device,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    attn_mask_type: Any = None,
) -> Tensor | None:
    """`DotProductAttention.forward` by `tree_attention`, or None unless it is plain causal attention.

    The inputs are [sequence, batch, heads, head size], and the result is [sequence, batch, heads x head size].
    """
    config = self.config
    length, batch = query.shape[:2]
    unusual = ("window_size", "apply_query_key_layer_scaling", "attn_logit_softcapping")
    if (
        any(getattr(config, name, None) for name in unusual)
        or config.softmax_type != "vanilla"
        or (self.training and config.attention_dropout)
        or (attn_mask_type or self.attn_mask_type).name != "causal"
        or len(key) != length
        or not (attention_mask is None or _is_causal(attention_mask))
    ):
        return None
    query, key, value = (tensor.transpose(0, 1).flatten(0, 1) for tensor in (query, key, value))
    output = device.tree_attention(query, key, value, _equal_sequences(batch, length, query.device), self.softmax_scale)
    return output.reshape(batch, length, -1).transpose(0, 1).contiguous()


def _permute(original: Function, device: Device) -> Function:
    # Later releases return two more results, about padding.
    padding = (None, None) if "tokens_per_expert" in inspect.signature(original).parameters else ()

    def short(
        device: Device, tokens: Tensor, routing_map: Tensor, probs: Any = None, num_out_tokens: Any = None
    ) -> Any:
        # Megatron gives the count as a plain number only when every token has the same number of experts.
        if probs is None or not isinstance(num_out_tokens, int) or not len(tokens) or num_out_tokens % len(tokens):
            return None
        experts = routing_map.float().topk(num_out_tokens // len(tokens)).indices
        copies, places = device.permute(tokens, experts)
        weights = probs.new_zeros(num_out_tokens).scatter(0, places.flatten(), probs.gather(1, experts).flatten())
        return copies, weights, places, *padding

    return _shortcut(short)(original, device)


def _unpermute(original: Function, device: Device) -> Function:
    def unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if sorted_indices.dim() == 2:  # ours: Megatron's are flat
            return device.unpermute(permuted_tokens, sorted_indices)
        return original(permuted_tokens, sorted_indices, *args, **kwargs)

    return unpermute


def _column_forward(original: Function, device: Device) -> Function:
    def forward_impl(self: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not kwargs.get("sequence_parallel") or kwargs.get("grad_output_buffer") is not None:
            return original(self, input, weight, *args, **kwargs)
        output = GatherThenLinear.apply(input, weight, self.tp_group, device)
        return output if kwargs["bias"] is None else output + kwargs["bias"]

    return forward_impl


def _row_forward(device: Device, self: Any, input_: Tensor) -> tuple[Tensor, Tensor | None] | None:
    if not self.sequence_parallel or self.explicit_expert_comm:
        return None
    output = LinearThenScatter.apply(input_, self.weight, self.tp_group, device)
    if self.skip_bias_add or self.bias is None:
        return output, self.bias
    return output + self.bias, None


KERNEL_PATCHES = (
    Patch(
        "megatron.core.transformer.*:bias_swiglu_impl",
        _shortcut(_swiglu),
        "Megatron's fused SwiGLU needs torch.compile",
        parameters="input bias fp8_input_store cpu_offload_input",
        optional="clamp_value gate_clamp_scale linear_clamp_scale",
    ),
    Patch(
        "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
        _new_norm,
        "Megatron's RMSNorm without Transformer Engine is not fused, and refuses sequence parallelism",
        parameters="cls config hidden_size eps persist_layer_norm zero_centered_gamma normalization",
    ),
    Patch(
        "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
        _shortcut(_rotate),
        "Megatron's fused rotation needs Transformer Engine",
        _with_kernel("rotate"),
        "t freqs rotary_interleaved mscale",
        optional="multi_latent_attention mla_rotary_interleaved inverse mla_output_remove_interleaving",
    ),
    Patch(
        "megatron.core.transformer.dot_product_attention:DotProductAttention.forward",
        _shortcut(_attend),
        "Megatron's attention without Transformer Engine stores all its scores",
        _with_kernel("tree_attention"),
        "self query key value attention_mask attn_mask_type attention_bias packed_seq_params",
    ),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher:permute",
        _permute,
        "Megatron's fused sorting of tokens by expert needs Transformer Engine",
        _with_kernel("permute"),
        "tokens routing_map probs num_out_tokens fused drop_and_pad",
        optional="tokens_per_expert align_size return_batch_invariant_inverse_map",
    ),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher:unpermute",
        _unpermute,
        "it undoes that sorting",
        _with_kernel("permute"),
        "permuted_tokens sorted_indices restore_shape probs routing_map fused drop_and_pad",
        optional="pad_offsets batch_invariant_inverse_map ep_invariant_combine",
    ),
    Patch(
        "megatron.core.tensor_parallel.layers:ColumnParallelLinear._forward_impl",
        _column_forward,
        "joins the all-gather of sequence parallelism with its product",
        _with_kernel("gather_matmul"),
        "self input weight args kwargs",
    ),
    Patch(
        "megatron.core.tensor_parallel.layers:RowParallelLinear.forward",
        _shortcut(_row_forward),
        "joins the reduce-scatter of sequence parallelism with its product",
        _with_kernel("matmul_scatter"),
        "self input_",
    ),
)
