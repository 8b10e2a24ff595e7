"""Qwen3's MoE models."""

from checkpoint_convert.family import Config, Family, decoder_shape, qwen_window, size
from checkpoint_convert.shape import Experts, ModelShape


def _shape(config: Config) -> ModelShape:
    dense = config.get("mlp_only_layers") or ()
    every = size(config, "decoder_sparse_step")
    layers = range(size(config, "num_hidden_layers"))
    experts = Experts(
        # transformers 5 saves the count under Mixtral's name.
        count=size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        per_token=size(config, "num_experts_per_tok"),
        ffn_size=size(config, "moe_intermediate_size"),
        layers=frozenset(layer for layer in layers if layer not in dense and (layer + 1) % every == 0),
        normalize=config["norm_topk_prob"],
    )
    return decoder_shape(config, qk_norm=True, window=qwen_window(config), experts=experts)


FAMILY = Family(
    "qwen3_moe",
    "Qwen3Moe",
    _shape,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "norm_topk_prob": False,
        "num_experts_per_tok": 8,
    },
    fixed={"dual_chunk_attention_config": None},
)
