"""The files that a rehearsal makes: a tiny model, and stand-ins for a tokenizer and data."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_convert.model_config import ModelConfig, parse_model_config
from mindrl.config.schema import Recipe
from mindrl.data.sums import BUILT_IN_SETS

# Every size divides by 2, for any kind of parallelism. A family ignores the fields that are not its own.
_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "head_dim": 8,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
_LEFT_OUT = ("quantization_config", "auto_map", "layer_types", "mlp_only_layers", "num_nextn_predict_layers")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_END = "<|end|>"
BYTE_VOCABULARY = 257


def tiny_model(real: ModelConfig, vocab_size: int | None) -> ModelConfig:
    """A config of the real model's family and features, with 4 small layers.

    `vocab_size` is given when another tokenizer takes the real one's place, and the special token ids are then dropped.
    """
    stated = {**real.family.defaults, **real.fields}
    dropped = _LEFT_OUT + (_TOKEN_IDS if vocab_size else ())
    fields = {
        key: _SIZES[key] if key in _SIZES and value else value for key, value in stated.items() if key not in dropped
    }
    fields.update(vocab_size=vocab_size or real.shape.vocab_size, head_dim=8)
    return parse_model_config({**fields, "num_key_value_heads": 4 if real.shape.kv_heads == real.shape.heads else 2})


def write_model(folder: Path, model: ModelConfig, seed: int) -> Path:
    """Write a Hugging Face checkpoint of `model` with random weights, and return its folder."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(seed)
    tensors = {
        name: random.normal(1.0 if "norm" in name else 0.0, 0.1, shape).astype(np.float32)
        for name, shape in model.tensor_shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(dict(model.fields), indent=2))
    return folder


def write_byte_tokenizer(folder: Path) -> Path:
    """Write a tokenizer with a token for each byte, an end token and a chat template, and return its folder."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + _END + "{% endfor %}assistant: "
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_sums(path: Path, recipe: Recipe) -> Path:
    """Write a JSONL dataset of additions with the recipe's own field names and data sources, and return its path."""
    prompt_key = "prompt" if recipe.data.prompt_key == "auto" else recipe.data.prompt_key
    answer_key = "answer" if recipe.data.answer_key == "auto" else recipe.data.answer_key
    sources: list[Any] = [source for entry in recipe.reward.verifiers for source in entry.sources or ()] or ["sums"]
    rows = (
        {prompt_key: row["prompt"], answer_key: row["answer"], "data_source": sources[index % len(sources)]}
        for index, row in enumerate(BUILT_IN_SETS["builtin:sums-eval"]())
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
