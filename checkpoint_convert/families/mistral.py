"""Mistral: Llama with a sliding window."""

from checkpoint_convert.family import Config, Family, decoder_shape
from checkpoint_convert.shape import ModelShape


def _shape(config: Config) -> ModelShape:
    return decoder_shape(config, window=config["sliding_window"])


FAMILY = Family(
    "mistral",
    "Mistral",
    _shape,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
