"""DeepSeek's multi-token prediction (MTP) layers, under MindSpeed's names. RL carries them and does not train them."""

from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shape import ModelShape
from checkpoint_convert.weights import EMBEDDING, OUTPUT_HEAD, Split, Weight, plain

# Hugging Face stores these again in each prediction layer, where Megatron shares the model's own.
SHARED_TENSORS = {"embed_tokens.weight": EMBEDDING, "shared_head.head.weight": OUTPUT_HEAD}


def declared_layers(model: ModelConfig) -> int:
    return model.fields.get("num_nextn_predict_layers") or 0


def hf_prefix(shape: ModelShape, index: int) -> str:
    return f"model.layers.{shape.layers + index}."


def output_norm_name(index: int) -> str:
    return f"mtp.final_layernorms.{index}.weight"


def own_weights(shape: ModelShape, index: int) -> list[Weight]:
    """What a prediction layer has besides its transformer layer."""
    prefix, hidden = f"mtp.layers.{index}", shape.hidden_size
    return [
        plain(f"{prefix}.enorm.weight", "enorm.weight", hidden),
        plain(f"{prefix}.hnorm.weight", "hnorm.weight", hidden),
        plain(f"{prefix}.eh_proj.weight", "eh_proj.weight", hidden, 2 * hidden, split=Split.ROWS),
        plain(output_norm_name(index), "shared_head.norm.weight", hidden),
    ]


def embedding_copy(shape: ModelShape) -> Weight:
    """Under PP, the stage with the prediction layers holds one."""
    size = (shape.vocab_size, shape.hidden_size)
    return plain("embedding.word_embeddings.weight", "embed_tokens.weight", *size, split=Split.VOCAB)
