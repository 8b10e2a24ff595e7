"""DeepSeek-V3 and R1."""

from checkpoint_convert.family import Config, Family, decoder_shape, size
from checkpoint_convert.shape import Experts, LatentAttention, ModelShape


def _shape(config: Config) -> ModelShape:
    latent = LatentAttention(
        query_rank=config["q_lora_rank"] and size(config, "q_lora_rank"),
        kv_rank=size(config, "kv_lora_rank"),
        qk_nope_head_dim=size(config, "qk_nope_head_dim"),
        rope_size=size(config, "qk_rope_head_dim"),
        value_size=size(config, "v_head_dim"),
        interleaved_rope=config["rope_interleave"],
    )
    experts = Experts(
        count=size(config, "n_routed_experts"),
        per_token=size(config, "num_experts_per_tok"),
        ffn_size=size(config, "moe_intermediate_size"),
        layers=frozenset(range(config["first_k_dense_replace"], size(config, "num_hidden_layers"))),
        normalize=config["norm_topk_prob"],
        shared_ffn_size=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        sigmoid=True,
        groups=size(config, "n_group"),
        groups_per_token=size(config, "topk_group"),
        scale=config["routed_scaling_factor"],
    )
    # Every head has its own key and value, expanded from the latent.
    return decoder_shape(
        {**config, "num_key_value_heads": None},
        head_size=latent.qk_nope_head_dim + latent.rope_size,
        latent=latent,
        experts=experts,
    )


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3",
    _shape,
    defaults={
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
)
