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
    """One rank's model_optim_rng.pt: a state dict for each virtual stage (`chunks`), and Megatron's `args`."""

    path: Path
    # The numbers in its folder's name.
    fields: tuple[int, ...]
    chunks: list[StateDict]
    arguments: dict[str, Any]


def rank_folders(iteration: Path) -> list[Path]:
    """The `mp_rank_*` folders in an `iter_N` folder, sorted by name."""
    return sorted(path for path in iteration.iterdir() if re.fullmatch(r"mp_rank(_\d+){1,3}", path.name))


def layer_count(chunk: StateDict) -> int:
    """How many decoder layers a virtual stage's state dict holds."""
    return len({match[1] for name in chunk if (match := _LAYER.match(name))})


def find(files: Iterable[RankFile], *suffixes: str) -> StoredTensor | None:
    """The first tensor in `files` whose name ends in one of `suffixes`, or None."""
    for file in files:
        for chunk in file.chunks:
            for name, tensor in chunk.items():
                if name.endswith(suffixes):
                    return tensor
    return None


def _standardize(state: Any, path: Path, latent: bool) -> StateDict:
    """A state dict's tensors under standard names, with layers numbered without the gaps that no-op layers leave."""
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
    """Index the file in an `mp_rank_*` folder, and run none of its code. `latent` says whether the model has MLA."""
    path = folder / RANK_FILE
    content = read_torch_file(path)
    if not isinstance(content, dict) or not ({"model", "model0"} & content.keys()):
        raise CheckpointError(f"{path} has no entry 'model' or 'model0'")
    version = content.get("checkpoint_version", 3.0)
    if not isinstance(version, int | float) or version < 2:
        raise CheckpointError(f"{path} has checkpoint_version {version}; QKV rows have another order before 2.0")
    if "model" in content:
        keys = ["model"]
    else:
        keys = [f"model{chunk}" for chunk in range(len(content)) if f"model{chunk}" in content]
    chunks = [_standardize(content[key], path, latent) for key in keys]
    arguments = getattr(content.get("args"), "state", None)
    if not isinstance(arguments, dict):
        arguments = {}
    if arguments.get(FILLER_BIAS):
        chunks[-1].pop(SCALAR_BIAS_IN_MEGATRON, None)
    fields = tuple(map(int, folder.name.split("_")[2:]))
    return RankFile(path, fields, chunks, arguments)
