"""What a model computes, in terms that no file format owns."""

from dataclasses import dataclass

from checkpoint_convert.rope import Rope


@dataclass(frozen=True)
class Experts:
    """A model's MoE layers: `count` routed experts, of which the router picks `per_token` (top-k)."""

    count: int
    per_token: int
    ffn_size: int
    # The numbers of the MoE layers. The others have a dense MLP.
    layers: frozenset[int]
    # Whether the chosen experts' weights are made to add up to 1 (`norm_topk_prob`), before `scale` multiplies them.
    normalize: bool = True
    # The width of all shared experts together.
    shared_ffn_size: int = 0
    # Sigmoid scores with a selection bias, chosen from the best groups; otherwise softmax.
    sigmoid: bool = False
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class LatentAttention:
    """The sizes of DeepSeek's multi-head latent attention (MLA)."""

    query_rank: int | None  # `q_lora_rank`; None if the queries have no down projection
    kv_rank: int  # `kv_lora_rank`
    qk_nope_head_dim: int
    rope_size: int  # `qk_rope_head_dim`
    value_size: int  # `v_head_dim`
    interleaved_rope: bool

    @property
    def plain_size(self) -> int:
        """The released name of `qk_nope_head_dim`, which a user's family may read."""
        return self.qk_nope_head_dim


@dataclass(frozen=True)
class ModelShape:
    """The sizes and switches of a decoder. It is all that mindrl needs to build the model in Megatron."""

    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    # Whether the output head shares the embedding's weight.
    tied: bool
    # Whether the head gives one number for each token, as a critic's or a reward model's does, and not logits.
    scalar_head: bool
    # Looking this token up gives the embedding no gradient, as in transformers.
    padding_id: int | None = None
    # The width of sliding window attention.
    window: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    latent: LatentAttention | None = None
    # Whether a scalar head has a bias. MindSpeed's have one, and transformers' do not.
    head_bias: bool = False

    @property
    def context(self) -> int:
        """The longest sequence. Up to its width, a sliding window is full attention."""
        return min(self.rope.context, self.window or self.rope.context)

    def has_experts(self, layer: int) -> bool:
        """Whether the layer with this number, counted over the whole model, is an MoE layer."""
        return self.experts is not None and layer in self.experts.layers
