"""What a model computes, in terms that no file format owns."""

from dataclasses import dataclass

from checkpoint_convert.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    ffn_size: int
    layers: frozenset[int]
    normalize: bool = True
    shared_ffn_size: int = 0
    # Sigmoid scores with a selection bias, chosen from the best groups; otherwise softmax.
    sigmoid: bool = False
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class LatentAttention:
    query_rank: int | None
    kv_rank: int
    qk_nope_head_dim: int
    rope_size: int
    value_size: int
    interleaved_rope: bool

    @property
    def plain_size(self) -> int:
        """The released name of `qk_nope_head_dim`, which a user's family may read."""
        return self.qk_nope_head_dim


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    tied: bool
    scalar_head: bool
    # Looking this token up gives the embedding no gradient, as in transformers.
    padding_id: int | None = None
    window: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    latent: LatentAttention | None = None
    # Of a scalar head. MindSpeed's have one, and transformers' do not.
    head_bias: bool = False

    @property
    def context(self) -> int:
        """The longest sequence. Up to its width, a sliding window is full attention."""
        return min(self.rope.context, self.window or self.rope.context)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers
