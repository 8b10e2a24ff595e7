"""Mixtral: Mistral with routed experts in every layer."""

from checkpoint_convert.family import Config, Family, decoder_shape, size
from checkpoint_convert.shape import Experts, ModelShape
from checkpoint_convert.weights import Weight, grouped_query_attention, layer_norms, routed_experts


def _shape(config: Config) -> ModelShape:
    experts = Experts(
        count=size(config, "num_local_experts"),
        per_token=size(config, "num_experts_per_tok"),
        ffn_size=size(config, "intermediate_size"),
        layers=frozenset(range(size(config, "num_hidden_layers"))),
    )
    return decoder_shape(config, window=config.get("sliding_window"), experts=experts)


def _layer(shape: ModelShape, layer: int) -> list[Weight]:
    assert shape.experts
    experts = routed_experts(shape, shape.experts, hf_block="block_sparse_moe", hf_names=("w1", "w3", "w2"))
    return layer_norms(shape) + grouped_query_attention(shape) + experts


FAMILY = Family(
    "mixtral",
    "Mixtral",
    _shape,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed={"router_jitter_noise": 0},
    layer_weights=_layer,
    hf_spellings={".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."},
)
