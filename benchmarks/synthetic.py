"""The accelerator benchmark's models and workloads. All of their files are generated."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.random_model import write_model

KL_COEF = 0.04


class Workload(NamedTuple):
    prompts: int
    samples: int
    prompt_tokens: int
    max_new_tokens: int
    # With it, so many ids are stop ids that a random model's lengths are geometric with this mean.
    mean_tokens: int | None = None

    def stop_ids(self, vocab_size: int) -> list[int]:
        return list(range(vocab_size // self.mean_tokens)) if self.mean_tokens else []

    def prompt_ids(self, vocab_size: int, steps: int) -> list[list[int]]:
        """Of every step. Short ones differ in length, by up to a fifth."""
        random, spread = np.random.default_rng(0), self.prompt_tokens // 5 if self.prompt_tokens < 1000 else 0
        lengths = self.prompt_tokens + random.integers(-spread, spread + 1, self.prompts * steps)
        return [random.integers(1, vocab_size, length).tolist() for length in lengths]


class Size(NamedTuple):
    # The fields of config.json, by name.
    models: dict[str, dict[str, Any]]
    workloads: dict[str, Workload]


_QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "vocab_size": 151936}
_QWEN3 |= {"max_position_embeddings": 40960, "rope_theta": 1000000, "eos_token_id": 0}
_DENSE = {**_QWEN3, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
_DENSE |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
_MOE = {**_QWEN3, "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
_MOE |= {"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 4}
_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 512}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

SIZES = {
    "full": Size(
        {"dense": _DENSE, "experts": _MOE},
        {
            "maths": Workload(32, 8, 100, 512),
            "long-prompt": Workload(8, 16, 4096, 256),
            "long-tail": Workload(32, 8, 100, 4096, 500),
        },
    ),
    "tiny": Size(
        {"dense": _DENSE | _TINY, "experts": _MOE | _TINY | _TINY_EXPERTS},
        {
            "maths": Workload(2, 4, 20, 12),
            "long-prompt": Workload(2, 4, 200, 8),
            "long-tail": Workload(2, 4, 20, 64, 8),
        },
    ),
}


def write_model_and_tokenizer(folder: Path, config: dict[str, Any], dtype: str) -> None:
    """A token's text is its id."""
    write_model(folder, {**config, "dtype": dtype}, getattr(torch, dtype))
    names = ["<end>", *map(str, range(1, config["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_prompts(path: Path, prompts: list[list[int]]) -> None:
    path.write_text("".join(json.dumps({"prompt": " ".join(map(str, ids)), "answer": "0"}) + "\n" for ids in prompts))
