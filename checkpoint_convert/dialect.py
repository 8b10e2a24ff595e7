"""The ways in which Megatron programs name and store the same weights."""

from dataclasses import dataclass, replace
from typing import Literal

from checkpoint_convert.shape import ModelShape
from checkpoint_convert.weights import Part, Split, Weight

# Transformer Engine keeps a norm inside the linear layer that follows it.
FUSED_NORM_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
}
_DOWN_PROJECTIONS = ("self_attention.linear_q_down_proj.weight", "self_attention.linear_kv_down_proj.weight")


@dataclass(frozen=True)
class Dialect:
    # `weight1` and `weight2`, as mindrl's own model holds them; otherwise `local_experts.N`.
    grouped_experts: bool = True
    # mcore has separate down projections. MindSpeed fuses them, and may split the up projections.
    latent_names: Literal["mcore", "mindspeed", "mindspeed-split"] = "mcore"
    split_down_projections: bool = False
    split_scalar_head: bool = False
    vocab_multiple: int = 1
    # Numbers of empty layers that MindSpeed inserts to even out the stages.
    noop_layers: tuple[int, ...] = ()
    # DualPipeV: the second virtual stages run back from the last rank to the first.
    dualpipe: bool = False
    # Multi-token prediction layers, in the last stage's files.
    prediction_layers: int = 0

    def stage(self, pp: int, rank: int, chunk: int) -> int:
        """The place in the forward pass of a pipeline rank's virtual stage."""
        return chunk * pp + (pp - 1 - rank if self.dualpipe and chunk else rank)

    def adapt(self, weights: list[Weight], shape: ModelShape) -> list[Weight]:
        if self.split_scalar_head:
            weights = [replace(w, split=Split.COLUMNS) if w.name == "rm_head.weight" else w for w in weights]
        if self.split_down_projections:
            weights = [replace(w, split=Split.ROWS) if w.name in _DOWN_PROJECTIONS else w for w in weights]
        if self.latent_names != "mcore":
            weights = _fuse_down_projections(weights)
        if self.latent_names == "mindspeed-split":
            weights = [half for weight in weights for half in _split_up_projection(weight, shape)]
        return weights


def _fuse_down_projections(weights: list[Weight]) -> list[Weight]:
    fused = ("self_attention.linear_q_proj.weight", *_DOWN_PROJECTIONS)
    parts = tuple(part for weight in weights if weight.name in fused for part in weight.parts)
    if not parts:
        return weights
    return [Weight("self_attention.linear_qkv.weight", parts), *(w for w in weights if w.name not in fused)]


def _split_up_projection(weight: Weight, shape: ModelShape) -> list[Weight]:
    names = {
        "self_attention.linear_q_up_proj.weight": ("linear_qk_nope", "linear_qk_rope"),
        "self_attention.linear_kv_up_proj.weight": ("linear_kv_nope", "linear_v"),
    }.get(weight.name)
    if names is None or shape.latent is None:
        return [weight]
    source = weight.parts[0]
    per_head, cut = source.shape[0] // shape.heads, shape.latent.qk_nope_head_dim
    heads = [source.rows[start : start + per_head] for start in range(0, source.shape[0], per_head)]
    return [
        Weight(
            f"self_attention.{name}.weight", tuple(Part(source.name, source.shape, h[cols]) for h in heads), Split.ROWS
        )
        for name, cols in zip(names, (slice(cut), slice(cut, None)), strict=True)
    ]
