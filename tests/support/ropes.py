"""Rope settings on which the engines' own defaults differ from transformers', and what transformers makes of them."""

import torch
import transformers

from checkpoint_convert.model_config import parse_model_config
from tests.support import tiny_models

YARN = tiny_models.YARN
ROPES = [
    ("qwen3", {"rope_type": "default"}),
    ("qwen3", {"rope_type": "linear", "factor": 2}),
    ("qwen3", {**tiny_models.LLAMA3_ROPE, "original_max_position_embeddings": 64}),
    ("qwen3", YARN),
    ("qwen3", {"rope_type": "yarn", "factor": 4.0}),
    ("qwen3", {**YARN, "truncate": False, "beta_fast": 16}),
    ("qwen3", {**YARN, "attention_factor": 1.5}),
    ("qwen3", {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}),
    ("qwen3", {**YARN, "attn_factor": 0.88, "extrapolation_factor": 0.5}),
    ("deepseek_v3", YARN),
    ("deepseek_v3", {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}),
    ("deepseek_v3", {**YARN, "mscale": 0.7}),
    ("deepseek_v3", {**YARN, "mscale_all_dim": 0.7}),
    ("deepseek_v3", {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7, "attention_factor": 1.5}),
]
SIZE, LENGTH = 16, 500


def _fields(family, rope, **changes):
    """In transformers 4's form."""
    config = tiny_models.build(family, num_hidden_layers=1).config.to_dict()
    del config["rope_parameters"]
    sizes = {"head_dim": SIZE, **({"qk_rope_head_dim": SIZE} if family == "deepseek_v3" else {})}
    return {**config, **sizes, "rope_theta": 5e4, "rope_scaling": dict(rope), **changes}


def model_with(family, rope, **changes):
    return parse_model_config(_fields(family, rope, **changes))


def expected_table(family, rope):
    """Cosines and sines, [2, LENGTH, SIZE]."""
    config = transformers.AutoConfig.for_model(**_fields(family, rope))
    rotary = transformers.AutoModel.from_config(config).rotary_emb
    return torch.cat(rotary(torch.zeros(1), torch.arange(LENGTH)[None]))
