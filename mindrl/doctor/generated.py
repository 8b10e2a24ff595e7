"""The files that the doctor makes up: random weights at the real widths, a tokenizer of numbers, and prompts."""

import json
import shutil
import zlib
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.formats.hf import write_hf
from checkpoint_convert.model_config import ModelConfig

# Drawing billions of numbers would take minutes, so tensors repeat these. A prime, so that no two rows are equal.
_POOL_SIZE = 4_194_301


@cache
def _pool() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32))


def _random_tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Scaled so that hidden states and logits stay near 1, and every module has a say in the log-probs."""
    count, start = int(np.prod(shape)), zlib.crc32(name.encode()) % _POOL_SIZE
    values = torch.cat([_pool()[start : start + count], _pool()[: min(start, max(start + count - _POOL_SIZE, 0))]])
    if "bias" in name:
        values = 0.01 * values
    elif len(shape) == 1:
        values = 1 + 0.1 * values
    else:
        values = values * shape[-1] ** -0.5
    return values.to(dtype).repeat(-(-count // len(values)))[:count].view(shape)


def write_config(folder: Path, model: ModelConfig) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(dict(model.fields), indent=2))
    for path in code.glob("*.py") if (code := vars(model).get("code")) else ():
        shutil.copyfile(path, folder / path.name)
    return folder


def write_weights(folder: Path, model: ModelConfig, dtype: torch.dtype) -> None:
    planned = {}
    for name, shape in model.tensor_shapes.items():
        own = torch.float32 if name in model.fp32_tensors else dtype
        planned[name] = PlannedTensor(shape, own, partial(_random_tensor, name, shape, own))
    write_hf(folder, planned)


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    """Each token is the word that spells its id."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    end = f"<{vocab_size - 1}>"
    words = {str(token): token for token in range(vocab_size - 1)} | {end: vocab_size - 1}
    tokenizer = Tokenizer(models.WordLevel(words, end))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_prompts(path: Path, lengths: list[int], vocab_size: int) -> Path:
    """Of random tokens. All begin alike, as after a system prompt."""
    random = np.random.default_rng(0)
    common = random.integers(vocab_size - 1, size=min(lengths) * 2 // 3)
    prompts = [[*common, *random.integers(vocab_size - 1, size=length - len(common))] for length in lengths]
    path.write_text("".join(json.dumps({"prompt": " ".join(map(str, one)), "answer": "0"}) + "\n" for one in prompts))
    return path
