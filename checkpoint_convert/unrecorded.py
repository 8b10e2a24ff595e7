"""Recognising the models that releases wrote before they kept a record of their files."""

import json
import re
from pathlib import Path

from checkpoint_convert.written import leaves

_WEIGHTS = re.compile(
    r"(model(-\d{5}-of-\d{5})?|adapter_model|prediction_layers)\.safetensors|model\.safetensors\.index\.json"
    r"|latest_checkpointed_iteration\.txt|mindrl_format\.json|mindrl_step\.txt"
    r"|iter_0000001/(mp_rank_[\d_]+/model_optim_rng\.pt|__0_\d+\.distcp|common\.pt|\.metadata|metadata\.json)"
)
_CONFIGS = ("config.json", "adapter_config.json")
_TOKENIZER = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "added_tokens.json"),
    *("special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_LARGEST_HEADER = 10**8


def is_model_file(name: Path) -> bool:
    """Whether a converted or exported model may have a file of this name, relative to its folder."""
    return bool(_WEIGHTS.fullmatch(name.as_posix())) or name.as_posix() in (*_CONFIGS, *_TOKENIZER)


def model_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """By their names: the weights and config of the model in `folder`; and its tokenizer, which users also edit."""
    found = [leaf for child in folder.iterdir() for leaf in leaves(child)] if folder.is_dir() else []
    named = [p for p in found if is_model_file(p.relative_to(folder)) and p.is_file() and not p.is_symlink()]
    return [p for p in named if p.name not in _TOKENIZER], [p for p in named if p.name in _TOKENIZER]


def _is_our_safetensors(path: Path) -> bool:
    """We store a dtype's tensors in the order of the forward pass. The safetensors library sorts them by name."""
    try:
        with open(path, "rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)))
        if header.pop("__metadata__")["format"] != "pt":
            return False
        in_place = sorted(header, key=lambda name: header[name]["data_offsets"])
        first = [name for name in in_place if header[name]["dtype"] == header[in_place[-1]]["dtype"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    return list(header) == in_place and first != sorted(first)


def was_converted(folder: Path) -> bool:
    """Whether `folder` holds a model that mindrl converted or exported. A run's checkpoint is neither."""
    if (folder / "mindrl_format.json").is_file():
        return not any((folder / name).exists() for name in ("state.json", "optimizer"))
    shards = [path for path in folder.glob("model*.safetensors") if is_model_file(Path(path.name))]
    return any(_is_our_safetensors(path) for path in shards if not path.is_symlink())
