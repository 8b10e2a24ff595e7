"""Your own model family: Phi-3, which computes what Llama does and stores it in fused tensors.

mindrl train quickstart model.family=examples/family.py model.path=microsoft/Phi-3-mini-4k-instruct run.dir=runs/phi
mindrl convert microsoft/Phi-3-mini-4k-instruct phi-tp2 --family examples/family.py --tp 2 --verify
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from checkpoint_convert import Family, ModelShape, Part, Weight, decoder_shape, standard_layer


def read_shape(config: Mapping[str, Any]) -> ModelShape:
    return decoder_shape(config, window=config.get("sliding_window"))


def layer_weights(shape: ModelShape, layer: int) -> list[Weight]:
    """Llama's map, with each part found in the rows of a fused tensor."""
    queries, keys, ffn = shape.heads * shape.head_size, shape.kv_heads * shape.head_size, shape.ffn_size
    qkv, gate_up = ("self_attn.qkv_proj.weight", queries + 2 * keys), ("mlp.gate_up_proj.weight", 2 * ffn)
    places = {
        "self_attn.q_proj.weight": (qkv, 0),
        "self_attn.k_proj.weight": (qkv, queries),
        "self_attn.v_proj.weight": (qkv, queries + keys),
        "mlp.gate_proj.weight": (gate_up, 0),
        "mlp.up_proj.weight": (gate_up, ffn),
    }

    def found(part: Part) -> Part:
        if part.name not in places:
            return part
        (name, rows), start = places[part.name]
        return Part(name, (rows, shape.hidden_size), range(start + part.rows.start, start + part.rows.stop))

    return [replace(weight, parts=tuple(map(found, weight.parts))) for weight in standard_layer(shape, layer)]


FAMILY = Family(
    model_type="phi3",
    class_prefix="Phi3",
    read_shape=read_shape,
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    layer_weights=layer_weights,
)
