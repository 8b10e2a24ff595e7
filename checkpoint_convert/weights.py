"""The words of a weight map, and the sub-maps that families share.

A `Weight` says which rows of which Hugging Face tensors, in which order, make one Megatron
tensor, and how tensor parallelism cuts it. Names of a layer's weights are relative to the layer.
"""

from dataclasses import dataclass
from enum import Enum, auto

from checkpoint_convert.shape import Experts, LatentAttention, ModelShape


class Split(Enum):
    """How tensor parallelism cuts a weight of [outputs, inputs]."""

    NONE = auto()  # every rank holds all of it
    ROWS = auto()  # by outputs, as in Megatron's ColumnParallelLinear
    EACH_PART = auto()  # every shard holds its share of each part: gate, then up
    COLUMNS = auto()  # by inputs, as in Megatron's RowParallelLinear
    VOCAB = auto()  # rows, padded until they divide


@dataclass(frozen=True)
class Part:
    """Some `rows` of the Hugging Face tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    rows: range


@dataclass(frozen=True)
class Weight:
    """The Megatron tensor `name`: its `parts` stacked along the rows, and the `split` by which TP cuts it."""

    name: str
    parts: tuple[Part, ...]
    split: Split = Split.NONE
    per_expert: bool = False  # the parts' names hold `{expert}`
    always_fp32: bool = False


def whole(name: str, *shape: int) -> Part:
    """All rows of a Hugging Face tensor, as a part."""
    return Part(name, shape, range(shape[0]))


def plain(name: str, hf_name: str, *shape: int, split: Split = Split.NONE) -> Weight:
    """A Megatron tensor that is one whole Hugging Face tensor under another name."""
    return Weight(name, (whole(hf_name, *shape),), split)


def layer_norms(shape: ModelShape) -> list[Weight]:
    """The norms before a layer's attention and before its MLP."""
    return [
        plain("input_layernorm.weight", "input_layernorm.weight", shape.hidden_size),
        plain("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", shape.hidden_size),
    ]


def _fused_qkv(shape: ModelShape, kind: str, *columns: int) -> Weight:
    """The "weight" or "bias" of Megatron's `linear_qkv`: each KV group's queries, then its key, then its value."""
    sizes = {"q": shape.heads // shape.kv_heads * shape.head_size, "k": shape.head_size, "v": shape.head_size}
    parts = []
    for group in range(shape.kv_heads):
        for letter, size in sizes.items():
            rows = range(group * size, (group + 1) * size)
            parts.append(Part(f"self_attn.{letter}_proj.{kind}", (size * shape.kv_heads, *columns), rows))
    return Weight(f"self_attention.linear_qkv.{kind}", tuple(parts), Split.ROWS)


def _attention_output(shape: ModelShape, value_size: int) -> Weight:
    size = (shape.hidden_size, shape.heads * value_size)
    return plain("self_attention.linear_proj.weight", "self_attn.o_proj.weight", *size, split=Split.COLUMNS)


def grouped_query_attention(shape: ModelShape) -> list[Weight]:
    """The weight map of GQA or multi-head attention, with the QKV bias and QK norms if the model has them."""
    weights = [_fused_qkv(shape, "weight", shape.hidden_size), _attention_output(shape, shape.head_size)]
    if shape.qkv_bias:
        weights.append(_fused_qkv(shape, "bias"))
    if shape.qk_norm:
        for letter in "qk":
            hf_name = f"self_attn.{letter}_norm.weight"
            weights.append(plain(f"self_attention.{letter}_layernorm.weight", hf_name, shape.head_size))
    return weights


def latent_attention(shape: ModelShape, latent: LatentAttention) -> list[Weight]:
    """The weight map of multi-head latent attention (MLA). TP leaves the down projections whole."""

    def weight(name: str, hf_name: str, *size: int, split: Split = Split.NONE) -> Weight:
        return plain(f"self_attention.{name}.weight", f"self_attn.{hf_name}.weight", *size, split=split)

    query_rows = shape.heads * (latent.qk_nope_head_dim + latent.rope_size)
    kv_rows = shape.heads * (latent.qk_nope_head_dim + latent.value_size)
    if latent.query_rank is None:
        query = [weight("linear_q_proj", "q_proj", query_rows, shape.hidden_size, split=Split.ROWS)]
    else:
        query = [
            weight("linear_q_down_proj", "q_a_proj", latent.query_rank, shape.hidden_size),
            weight("q_layernorm", "q_a_layernorm", latent.query_rank),
            weight("linear_q_up_proj", "q_b_proj", query_rows, latent.query_rank, split=Split.ROWS),
        ]
    return [
        *query,
        weight("linear_kv_down_proj", "kv_a_proj_with_mqa", latent.kv_rank + latent.rope_size, shape.hidden_size),
        weight("kv_layernorm", "kv_a_layernorm", latent.kv_rank),
        weight("linear_kv_up_proj", "kv_b_proj", kv_rows, latent.kv_rank, split=Split.ROWS),
        _attention_output(shape, latent.value_size),
    ]


def gated_mlp(
    shape: ModelShape,
    ffn_size: int,
    prefix: str = "mlp",
    hf_pattern: str = "mlp.{}.weight",
    hf_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    per_expert: bool = False,
) -> list[Weight]:
    """The weight map of a SwiGLU MLP under Megatron's `prefix`.

    `linear_fc1` is the gate and up projections, [2 * ffn_size, hidden], and `linear_fc2` is [hidden, ffn_size]. The
    `{}` in `hf_pattern` stands for each of `hf_names`: gate, up and down.
    """
    gate, up, down = (hf_pattern.replace("{}", name) for name in hf_names)
    first = (whole(gate, ffn_size, shape.hidden_size), whole(up, ffn_size, shape.hidden_size))
    return [
        Weight(f"{prefix}.linear_fc1.weight", first, Split.EACH_PART, per_expert),
        Weight(f"{prefix}.linear_fc2.weight", (whole(down, shape.hidden_size, ffn_size),), Split.COLUMNS, per_expert),
    ]


def routed_experts(
    shape: ModelShape,
    experts: Experts,
    hf_block: str = "mlp",
    hf_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> list[Weight]:
    """The weight map of an MoE block: router, routed and shared experts. `hf_block` is its Hugging Face name."""
    pattern = hf_block + ".experts.{expert}.{}.weight"
    weights = [
        plain("mlp.router.weight", f"{hf_block}.gate.weight", experts.count, shape.hidden_size),
        *gated_mlp(shape, experts.ffn_size, "mlp.experts", pattern, hf_names, per_expert=True),
    ]
    if experts.sigmoid:
        bias = whole(f"{hf_block}.gate.e_score_correction_bias", experts.count)
        weights.append(Weight("mlp.router.expert_bias", (bias,), always_fp32=True))
    if experts.shared_ffn_size:
        pattern = hf_block + ".shared_experts.{}.weight"
        weights += gated_mlp(shape, experts.shared_ffn_size, "mlp.shared_experts", pattern, hf_names)
    return weights


def standard_layer(shape: ModelShape, layer: int) -> list[Weight]:
    """The weight map of layer number `layer`, where Hugging Face's names are Llama's, or DeepSeek's for MLA and MoE."""
    attention = latent_attention(shape, shape.latent) if shape.latent else grouped_query_attention(shape)
    if shape.experts and shape.has_experts(layer):
        return layer_norms(shape) + attention + routed_experts(shape, shape.experts)
    return layer_norms(shape) + attention + gated_mlp(shape, shape.ffn_size)


EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
SCALAR_HEAD, SCALAR_HEAD_IN_MEGATRON = "score.weight", "rm_head.weight"
SCALAR_BIAS, SCALAR_BIAS_IN_MEGATRON = "score.bias", "rm_head.bias"
# Our own field of config.json, which says that the scalar head has that bias.
SCALAR_BIAS_FIELD = "score_bias"


def embedding(shape: ModelShape) -> Weight:
    """The token embedding, of [vocabulary, hidden]."""
    return plain("embedding.word_embeddings.weight", EMBEDDING, shape.vocab_size, shape.hidden_size, split=Split.VOCAB)


def final_norm(shape: ModelShape) -> Weight:
    """The norm after the last layer."""
    return plain("decoder.final_layernorm.weight", "model.norm.weight", shape.hidden_size)


def head(shape: ModelShape) -> list[Weight]:
    """The output layer of [vocabulary, hidden]; or a scalar head of [1, hidden], with its bias if it has one."""
    if shape.scalar_head:
        weight = plain(SCALAR_HEAD_IN_MEGATRON, SCALAR_HEAD, 1, shape.hidden_size)
        return [weight, plain(SCALAR_BIAS_IN_MEGATRON, SCALAR_BIAS, 1)] if shape.head_bias else [weight]
    hf_name = EMBEDDING if shape.tied else OUTPUT_HEAD
    return [plain("output_layer.weight", hf_name, shape.vocab_size, shape.hidden_size, split=Split.VOCAB)]
