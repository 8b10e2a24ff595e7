"""The forward pass of sampling, over the modules of a `PackedGPT`.

Megatron's layer cannot fuse a residual add with the next layer's norm, and splits tokens over TP ranks at the price of
twice the collectives. Here every TP rank has all tokens, as [tokens, hidden], and each block ends in one all-reduce.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from mindrl.models.embedding import local_embedding
from mindrl.models.experts import ExpertLayer
from mindrl.models.gpt import PackedGPT
from mindrl.models.latent_attention import LatentAttention
from mindrl.models.linear import current_weight
from mindrl.models.norm import RMSNorm
from mindrl.models.stream import CacheStream
from patches import Device


def _summed_over_tp(partial: Tensor) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() > 1:
        dist.all_reduce(partial, group=group)
    return partial


def _add_and_norm(device: Device, norm: RMSNorm, change: Tensor | None, residual: Tensor) -> tuple[Tensor, Tensor]:
    if change is None:
        return device.rms_norm(residual, norm.weight, norm.eps), residual
    return device.add_rms_norm(change, residual, norm.weight, norm.eps)


def _own_heads(qkv: Tensor, kv_heads: int, head_size: int) -> Tensor:
    """With more TP ranks than key heads, the weight's shards cut through heads. Each rank takes a key head again."""
    group = parallel_state.get_tensor_model_parallel_group()
    sharers = group.size() // kv_heads
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(qkv).view(len(qkv), kv_heads, -1, head_size)
    heads = whole[:, group.rank() // sharers, None]
    return torch.cat([heads[:, :, :-2].chunk(sharers, 2)[group.rank() % sharers], heads[:, :, -2:]], 2)


def _attention(module: Any, hidden: Tensor, stream: CacheStream) -> Tensor:
    shape, tp = module.config.shape, module.config.tensor_model_parallel_size
    qkv = module.linear_qkv.local_product(hidden)
    if tp > shape.kv_heads:
        qkv = _own_heads(qkv, shape.kv_heads, shape.head_size)
    else:
        qkv = qkv.view(len(qkv), shape.kv_heads // tp, -1, shape.head_size)
    query_gain, key_gain = (module.q_layernorm.weight, module.k_layernorm.weight) if shape.qk_norm else (None, None)
    cache, angles = stream.layer_cache(module.layer_number, qkv[:, :, -2], qkv[:, :, -1]), stream.rotate.angles
    query = stream.device.rotate_and_cache(qkv, query_gain, key_gain, shape.norm_eps, angles, *cache, stream.slots)
    return module.linear_proj.local_product(stream.attend_to_cache(cache, query).flatten(1))


def _latent_attention(module: LatentAttention, hidden: Tensor, stream: CacheStream) -> Tensor:
    """The cache holds each token's rotary key and latent, which all heads share."""
    sizes = module.sizes
    if sizes.query_rank is None:
        queries = module.linear_q_proj.local_product(hidden)
    else:
        queries = module.linear_q_up_proj.local_product(module.q_layernorm(module.linear_q_down_proj(hidden)))
    queries = queries.view(len(hidden), -1, sizes.qk_nope_head_dim + sizes.rope_size)
    nope_query, rope_query = queries.split([sizes.qk_nope_head_dim, sizes.rope_size], -1)
    latent, rope_key = module.linear_kv_down_proj(hidden)[:, None].split([sizes.kv_rank, sizes.rope_size], -1)
    rope_query, heads = stream.rotate(rope_query), queries.shape[1]
    cache = stream.store(module.layer, stream.rotate(rope_key), module.kv_layernorm(latent))

    if stream.is_decoding:
        # Attend within the latent space, by moving the up projection onto the query and the result.
        up = current_weight(module.linear_kv_up_proj).view(heads, -1, sizes.kv_rank)
        key_up, value_up = up.split([sizes.qk_nope_head_dim, sizes.value_size], 1)
        mixed = stream.attend_to_cache(cache, rope_query, torch.einsum("thd,hdr->thr", nope_query, key_up))
        output = torch.einsum("thr,hdr->thd", mixed, value_up)
    else:
        rope_keys, latents = stream.context(cache)
        expanded = module.linear_kv_up_proj.local_product(latents[:, 0]).view(len(latents), heads, -1)
        nope_keys, values = expanded.split([sizes.qk_nope_head_dim, sizes.value_size], -1)
        keys = torch.cat([nope_keys, rope_keys.expand(-1, heads, -1)], -1)
        output = stream.attend_to_context(torch.cat([nope_query, rope_query], -1), keys, values)
    return module.linear_proj.local_product(output.flatten(1))


def _mlp(module: Any, hidden: Tensor) -> Tensor:
    return module.linear_fc2.local_product(module.config.device.swiglu(module.linear_fc1.local_product(hidden)))


def _routed(layer: ExpertLayer, hidden: Tensor) -> Tensor:
    """Through experts that are all on this rank. No count goes to the host."""
    device = layer.config.device
    routing = layer.router.choose(device.wide_linear(hidden, layer.router.weight))
    copies, places = device.permute(hidden, routing.experts)
    weights = routing.weights.gather(1, routing.experts).flatten()
    ordered = torch.empty_like(weights).scatter_(0, places.flatten(), weights)
    return device.unpermute(layer.experts(copies, routing.chosen.sum(0), ordered)[0], places)


def _local_experts(layer: ExpertLayer, hidden: Tensor) -> Tensor:
    """TP ranks that hold the same shard of the experts divide the tokens."""
    config, count = layer.config, len(hidden)
    copies = config.tensor_model_parallel_size // config.expert_tensor_parallel_size
    if copies == 1:
        output = _routed(layer, hidden)
    else:
        own = parallel_state.get_tensor_model_parallel_rank() // config.expert_tensor_parallel_size
        rows, output = slice(own * count // copies, (own + 1) * count // copies), torch.zeros_like(hidden)
        if rows.start < rows.stop:
            output[rows] = _routed(layer, hidden[rows])
    return output + _mlp(layer.shared_experts, hidden) if layer.use_shared_expert else output


def _parallel_experts(layer: ExpertLayer, hidden: Tensor) -> Tensor:
    """Megatron's all-to-all, which wants each TP rank to bring its own tokens."""
    group = parallel_state.get_tensor_model_parallel_group()
    own = F.pad(hidden, (0, 0, 0, -len(hidden) % group.size())).chunk(group.size())[group.rank()]
    layer.router.routes = None
    output = tensor_parallel.gather_from_sequence_parallel_region(layer(own[:, None])[0])
    return output[: len(hidden), 0]


def _feed_forward(module: Any, hidden: Tensor) -> Tensor:
    if not isinstance(module, ExpertLayer):
        return _summed_over_tp(_mlp(module, hidden))
    if module.config.expert_model_parallel_size > 1:
        return _parallel_experts(module, hidden)
    return _summed_over_tp(_local_experts(module, hidden))


def embed(chunk: PackedGPT, tokens: Tensor) -> Tensor:
    return _summed_over_tp(local_embedding(chunk.config, chunk.embedding.word_embeddings.weight, tokens))


def run_layers(chunk: PackedGPT, hidden: Tensor, stream: CacheStream, on_progress: Callable[[], None]) -> Tensor:
    """A pipeline stage's layers, and on the last stage the final norm. `hidden` and the result are [tokens, hidden]."""
    device, residual, change = stream.device, hidden, None
    for layer in chunk.decoder.layers:
        hidden, residual = _add_and_norm(device, layer.input_layernorm, change, residual)
        attend: Any = _latent_attention if chunk.config.shape.latent else _attention
        change = _summed_over_tp(attend(layer.self_attention, hidden, stream))
        hidden, residual = _add_and_norm(device, layer.pre_mlp_layernorm, change, residual)
        change = _feed_forward(layer.mlp, hidden)
        on_progress()
    if chunk.post_process:
        return _add_and_norm(device, chunk.decoder.final_layernorm, change, residual)[0]
    return residual if change is None else residual + change
