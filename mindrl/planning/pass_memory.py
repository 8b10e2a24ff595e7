"""The bytes that a pass holds for a while: activations and the KV cache.

The counts are those of the CPU's operators. Accelerators' fused kernels keep as much or less.
"""

from checkpoint_convert.shape import ModelShape
from mindrl.config.schema import Parallel, RoleConfig
from patches.devices.traits import Traits


def _split(parallel: Parallel) -> int:
    """The ranks over which the activations between layers are split."""
    return parallel.tp if parallel.sequence_parallel else 1


def _norm(size: float, width: int) -> float:
    """Its input and the output that the next product keeps; in half precision, two tensors in fp32 instead of one."""
    return size * (4 + width + 4 * (width < 4))


def _attention(shape: ModelShape, parallel: Parallel, width: int) -> float:
    heads, kv_heads = shape.heads / parallel.tp, max(shape.kv_heads / parallel.tp, 1)
    kept = 2 * (heads + kv_heads) * shape.head_size * width
    if latent := shape.latent:
        kept += _norm((latent.kv_rank + (latent.query_rank or 0)) / _split(parallel), width)
        kept += heads * latent.value_size * width
    if shape.qk_norm:
        kept += (_norm(1, width) - width) * (heads + kv_heads) * shape.head_size
    # The all-to-all back to this rank's tokens makes a second copy of the output.
    return kept + (parallel.cp > 1) * heads * shape.head_size * width


def _mlp(shape: ModelShape, parallel: Parallel, layer: int, width: int) -> float:
    experts = shape.experts
    if not (experts and shape.has_experts(layer)):
        return 3 * shape.ffn_size / parallel.tp * width
    # With even routing, a rank's experts get as many tokens as it sends.
    routed = experts.per_token * (2 * shape.hidden_size * parallel.etp + 4 * experts.ffn_size) * width
    router = 4 * (3 * experts.count + shape.hidden_size * (width < 4))
    return (routed + router) / _split(parallel) + 3 * experts.shared_ffn_size / parallel.tp * width


def _layer(shape: ModelShape, role: RoleConfig, layer: int, width: int, recomputed: bool = False) -> float:
    """Bytes a token."""
    parallel, dropped = role.parallel, role.recompute.modules if recomputed else ()
    attention, mlp = _attention(shape, parallel, width), _mlp(shape, parallel, layer, width)
    if "core_attn" in dropped:
        attention -= shape.heads / parallel.tp * shape.head_size * width * (parallel.cp > 1)
    if ("moe" if shape.has_experts(layer) else "mlp") in dropped:
        mlp = 0
    return 2 * _norm(shape.hidden_size / _split(parallel), width) + attention + mlp


def _kept_by_stage(shape: ModelShape, role: RoleConfig, layers: range, width: int) -> float:
    recompute, layer_input = role.recompute, shape.hidden_size * width / _split(role.parallel)
    if recompute.granularity != "full":
        return sum(_layer(shape, role, layer, width, recompute.granularity == "selective") for layer in layers)
    if recompute.method == "uniform":
        return len(layers) / recompute.layers * layer_input
    whole = layers[recompute.layers :]
    return (len(layers) - len(whole)) * layer_input + sum(_layer(shape, role, layer, width) for layer in whole)


def _head(shape: ModelShape, parallel: Parallel, tokens: float, traits: Traits) -> float:
    rows, columns = traits.logit_tile
    tile = min(rows, tokens) * min(columns, shape.vocab_size / parallel.tp) * (not shape.scalar_head)
    return 4 * (4 * tokens * shape.hidden_size + 3 * tile)


def forward_bytes(shape: ModelShape, role: RoleConfig, tokens: int, width: int, traits: Traits) -> int:
    """Without gradients, one layer's tensors live at a time."""
    own = tokens / role.parallel.cp
    return int(max(own * _layer(shape, role, shape.layers - 1, width), _head(shape, role.parallel, own, traits)))


def prefill_bytes(shape: ModelShape, role: RoleConfig, tokens: int, context: int, width: int) -> int:
    """A prefill computes `tokens`, whole on every TP rank, and gathers one layer's keys of `context` tokens."""
    whole = role.model_copy(update={"parallel": role.parallel.model_copy(update={"sequence_parallel": False, "cp": 1})})
    gathered = 2 * max(shape.kv_heads // role.parallel.tp, 1) * shape.head_size
    if shape.latent:  # expanded, joined with the rotary key, and padded to one size
        gathered = 4 * shape.heads // role.parallel.tp * shape.head_size
    return int(tokens * _layer(shape, whole, shape.layers - 1, width) + context * gathered * width)


def training_bytes(
    shape: ModelShape, role: RoleConfig, pipeline_rank: int, tokens: int, micro_batches: int, width: int, traits: Traits
) -> int:
    parallel, recompute, own = role.parallel, role.recompute, tokens / role.parallel.cp
    stages = [
        parallel.layout.stage_layers(shape.layers, s) for s in range(pipeline_rank, parallel.layout.stages, parallel.pp)
    ]
    later = parallel.pp - 1 - pipeline_rank
    # Forward passes of a virtual stage that wait for their backward pass.
    waiting = later + 1 if parallel.vpp == 1 else 2 * later + (parallel.vpp - 1) * parallel.pp + 1
    kept = sum(_kept_by_stage(shape, role, layers, width) for layers in stages) / parallel.vpp
    # A stage also keeps what it received and what it sent.
    kept += 2 * shape.hidden_size * width / _split(parallel) * (parallel.pp > 1)
    kept *= min(waiting, micro_batches * parallel.vpp)

    last = stages[-1][-1]
    again = recompute.layers if (recompute.granularity, recompute.method) == ("full", "uniform") else 0
    if recompute.granularity == "selective" or (
        recompute.granularity == "full" and len(stages[-1]) <= recompute.layers
    ):
        again = again or 1
    gradients = max(_mlp(shape, parallel, last, width) / 2, _attention(shape, parallel, width) / 2)
    in_backward = own * (again * _layer(shape, role, last, width) + gradients)
    in_head = _head(shape, parallel, own, traits) * (later == 0)
    # Under an overlapped reduction, autograd is handed an unwritten tensor as large as the embedding table.
    lookup = shape.vocab_size / parallel.tp * shape.hidden_size * width * (pipeline_rank == 0 and not traits.is_host)
    return int(max(own * kept + max(in_backward, in_head), own * kept * (1 - 1 / min(waiting, micro_batches)) + lookup))


def cache_bytes_per_token(shape: ModelShape, parallel: Parallel, width: int) -> int:
    """On a rank of the longest stage. A latent is whole on every TP rank."""
    counts = parallel.layout.layer_counts(shape.layers)
    layers = max(sum(counts[rank :: parallel.pp]) for rank in range(parallel.pp))
    if shape.latent:
        return layers * (shape.latent.kv_rank + shape.latent.rope_size) * width
    return layers * 2 * max(shape.kv_heads // parallel.tp, 1) * shape.head_size * width
