"""A model's small files: finding them, here or on the Hub, and copying them."""

import json
import re
import shutil
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.model_config import ModelConfig

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template*",
    "*.tiktoken",
    "*.py",
    "LICENSE*",
)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def find_model(name: str, weights: bool = True) -> Path:
    """The folder of a model given by path or Hub name. Without `weights`, only its small files are fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{name} is a file; give the model's folder")
    if not is_hub_name(name):
        raise CheckpointError(f"the model folder {name} does not exist")
    folder = download(name, ("config.json", *_SMALL_FILES), quiet=True)
    for pattern in ("model*.safetensors*", "pytorch_model*.bin*") if weights else ():
        folder = download(name, (pattern,), quiet=any(folder.glob(pattern)))
        if any(folder.glob(pattern)):
            break
    return folder


@cache
def download(name: str, patterns: tuple[str, ...], quiet: bool, kind: str = "model") -> Path:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": quiet or None})

    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=list(patterns), tqdm_class=Bar))
    except Exception as error:  # the Hub's client raises its own errors and those of its HTTP library
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        local = "folder" if kind == "model" else "file"
        raise CheckpointError(
            f"{name} is not a {local}, and cannot be fetched from the Hugging Face Hub: {reason}"
        ) from None


def write_model_files(
    origin: Path, folder: Path, model: ModelConfig, dtype: str | None, has_prediction_layers: bool = False
) -> None:
    """Copy the tokenizer from `origin`, and write a config.json that describes the weights in `folder`."""
    for path in origin.iterdir():
        if path.is_file() and any(fnmatchcase(path.name, pattern) for pattern in _SMALL_FILES):
            shutil.copyfile(path, folder / path.name)
    fields = dict(model.fields)
    if fields.pop("quantization_config", None):
        dtype = dtype or "bfloat16"
    if dtype:
        fields.update(dict.fromkeys({"dtype", "torch_dtype"} & fields.keys() or ["dtype"], dtype))
    if fields.get("num_nextn_predict_layers") and not has_prediction_layers:
        fields["num_nextn_predict_layers"] = 0
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
