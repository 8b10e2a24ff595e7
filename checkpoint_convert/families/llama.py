"""Llama 2 and 3, and the models that borrow their code, such as SmolLM2."""

from checkpoint_convert.family import Family, decoder_shape

FAMILY = Family("llama", "Llama", decoder_shape, defaults={"max_position_embeddings": 2048})
