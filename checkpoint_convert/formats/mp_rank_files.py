"""The tensors and arguments in each `mp_rank_*` folder, under standard names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.pickles import Inert
from checkpoint_convert.files.stored import StoredTensor
from checkpoint_convert.files.torch_file import read_torch_file
from checkpoint_convert.formats.megatron_arguments import FILLER_BIAS
from checkpoint_convert.formats.megatron_folder import standard_name
from checkpoint_convert.formats.mp_rank_writer import RANK_FILE
from checkpoint_convert.weights import SCALAR_BIAS_IN_MEGATRON

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
StateDict = dict[str, StoredTensor]


@dataclass
class RankFile:
    path: Path
    # The numbers in its folder's name.
    fields: tuple[int, ...]
    chunks: list[StateDict]
    arguments: dict[str, Any]


def rank_folders(iteration: Path) -> list[Path]:
    return sorted(path for path in iteration.iterdir() if re.fullmatch(r"mp_rank(_\d+){1,3}", path.name))


def layer_count(chunk: StateDict) -> int:
    return len({match[1] for name in chunk if (match := _LAYER.match(name))})


def find(files: Iterable[RankFile], *suffixes: str) -> StoredTensor | None:
    found = (tensor for f in files for chunk in f.chunks for name, tensor in chunk.items() if name.endswith(suffixes))
    return next(found, None)


def _standardize(state: Any, path: Path, latent: bool) -> StateDict:
    """Standard names, and layers numbered without the gaps that no-op layers leave."""
    if not isinstance(state, dict):
        kind = state.origin if isinstance(state, Inert) else type(state).__name__
        raise CheckpointError(f"{path} holds its model as {kind}, not as a dict of tensors")
    if "language_model" in state:
        raise CheckpointError(f"{path} does not hold a Megatron-Core model; legacy models are not supported")
    for name, item in state.items():
        if isinstance(item, Inert) and name.endswith("weight"):
            raise CheckpointError(f"{path}: {name} is stored as {item.origin}, not as a floating-point tensor")
    tensors = {standard_name(name, latent): item for name, item in state.items() if isinstance(item, StoredTensor)}
    layers = sorted({int(match[1]) for name in tensors if (match := _LAYER.match(name))})
    return {
        _LAYER.sub(lambda match: f"decoder.layers.{layers.index(int(match[1]))}.{match[2]}", name): tensor
        for name, tensor in tensors.items()
    }


def read_rank_file(folder: Path, latent: bool) -> RankFile:
    path = folder / RANK_FILE
    content = read_torch_file(path)
    if not isinstance(content, dict) or not ({"model", "model0"} & content.keys()):
        raise CheckpointError(f"{path} has no entry 'model' or 'model0'")
    version = content.get("checkpoint_version", 3.0)
    if not isinstance(version, int | float) or version < 2:
        raise CheckpointError(f"{path} has checkpoint_version {version}; QKV rows have another order before 2.0")
    keys = ["model"] if "model" in content else [key for i in range(len(content)) if (key := f"model{i}") in content]
    chunks = [_standardize(content[key], path, latent) for key in keys]
    arguments = getattr(content.get("args"), "state", None)
    if not isinstance(arguments, dict):
        arguments = {}
    if arguments.get(FILLER_BIAS):
        chunks[-1].pop(SCALAR_BIAS_IN_MEGATRON, None)
    return RankFile(path, tuple(map(int, folder.name.split("_")[2:])), chunks, arguments)
