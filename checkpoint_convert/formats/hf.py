"""Reads and writes the weights of Hugging Face folders: safetensors or `.bin`, sharded or not, and FP8 on reading."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.safetensors import read_safetensors, write_safetensors
from checkpoint_convert.files.stored import PlannedTensor, StoredTensor
from checkpoint_convert.files.torch_file import read_torch_file
from checkpoint_convert.formats.leftovers import refuse_unexpected
from checkpoint_convert.model_config import ModelConfig, read_json
from checkpoint_convert.mtp import declared_layers
from checkpoint_convert.regions import full
from checkpoint_convert.source import Piece, Source
from checkpoint_convert.weights import EMBEDDING, OUTPUT_HEAD

_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CARRIED_FILE = "prediction_layers.safetensors"
_SCALE = "_scale_inv"
_FILE_SIZE = 5 * 10**9


def has_hf_weights(folder: Path) -> bool:
    """Whether `folder` has a Hugging Face weights file, or an index of several."""
    return any((folder / name).exists() for name in _ENTRY_FILES)


def stored_tensors(folder: Path, whole: bool) -> dict[str, StoredTensor]:
    """Where each tensor of a Hugging Face folder lies, by its stored name. Unless `whole`, absent files are skipped."""
    entry = next(folder / name for name in _ENTRY_FILES if (folder / name).exists())
    paths = [entry]
    if entry.suffix == ".json":
        listed = read_json(entry).get("weight_map")
        if not isinstance(listed, dict) or any(Path(str(name)).name != name for name in listed.values()):
            raise CheckpointError(f"{entry}: weight_map must map each tensor to a file in the same folder")
        paths = [folder / name for name in sorted(set(listed.values())) if whole or (folder / name).exists()]
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        content = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a state dict")
        tensors.update({name: item for name, item in content.items() if isinstance(item, StoredTensor)})
    return tensors


def _dequantize(weight: StoredTensor, scale: StoredTensor, block: Sequence[int]) -> Tensor:
    """An FP8 weight of [..., rows, columns] in bf16. `scale` has a number for each `block` of rows and columns."""
    values, scales = weight.load().float(), scale.load().float()
    for dim, size in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.mul_(scales).bfloat16()


def _piece(name: str, stored: Mapping[str, StoredTensor], model: ModelConfig) -> Piece:
    """A stored tensor as one whole piece. An FP8 one is dequantised as it is loaded."""
    tensor = stored[name]
    if tensor.dtype.itemsize > 1:
        return Piece(full(tensor.shape), tensor.dtype, tensor.load)
    scale = stored.get(name + _SCALE)
    block = (model.fields.get("quantization_config") or {}).get("weight_block_size") or (128, 128)
    block_counts = [-(-size // step) for size, step in zip(tensor.shape[-2:], block, strict=False)]
    grid = (*tensor.shape[:-2], *block_counts)
    if scale is None or scale.shape != grid:
        raise CheckpointError(f"{tensor.path}: {name} is FP8, but has no block scales {name + _SCALE} of shape {grid}")
    return Piece(full(tensor.shape), torch.bfloat16, partial(_dequantize, tensor, scale, block))


def _select(load: Callable[[], Tensor], expert: int, rows: slice) -> Tensor:
    return load()[expert, rows]


def _unstack(name: str, piece: Piece) -> Iterator[tuple[str, Piece]]:
    """Stacked experts as one tensor per expert and projection; any other tensor as it is."""
    match = re.fullmatch(r"(.*\.experts)\.(gate_up|gate|up|down)_proj", name)
    if not match or len(piece.region) != 3:
        yield name, piece
        return
    experts, rows, columns = piece.region
    projections = match[2].split("_")
    size = len(rows) // len(projections)
    for expert in experts:
        for index, projection in enumerate(projections):
            load = partial(_select, piece.load, expert, slice(index * size, (index + 1) * size))
            yield f"{match[1]}.{expert}.{projection}_proj.weight", Piece((range(size), columns), piece.dtype, load)


def _named_pieces(stored: Mapping[str, StoredTensor], model: ModelConfig) -> dict[str, Piece]:
    """The stored tensors under the model's own names, without FP8 scales and spare tensors."""
    pieces = {}
    for stored_name in stored:
        if stored_name.endswith(_SCALE) and stored_name.removesuffix(_SCALE) in stored:
            continue
        whole = _piece(stored_name, stored, model)
        named = [(stored_name, whole)] if stored_name in model.tensor_shapes else _unstack(stored_name, whole)
        for name, piece in named:
            if own := model.own_name(name):
                pieces[own] = piece
    return pieces


def read_hf(folder: Path, model: ModelConfig, drop: Sequence[str], whole: bool) -> Source:
    """Index a Hugging Face folder, and check its tensors' names and shapes against `model`.

    `drop` lists patterns of unexpected tensors to leave out. Unless `whole`, this machine may lack some files.
    """
    pieces = _named_pieces(stored_tensors(folder, whole), model)
    source = Source(folder, model, "Hugging Face")
    if model.shape.tied and OUTPUT_HEAD in pieces:
        head = pieces.pop(OUTPUT_HEAD)
        embedding = pieces.setdefault(EMBEDDING, head)
        if whole and not torch.equal(embedding.load(), head.load()):
            raise CheckpointError(
                f"{folder}: tie_word_embeddings is true, but {OUTPUT_HEAD} differs from {EMBEDDING}; "
                "set it to false in config.json to keep both"
            )
    left_over = []
    for name, piece in pieces.items():
        shape = tuple(map(len, piece.region))
        expected = model.tensor_shapes.get(name)
        if expected is not None and shape != expected:
            raise CheckpointError(f"{folder}: {name} has the shape {shape}, but config.json implies {expected}")
        if expected is None and not _is_mtp_tensor(name, model):
            left_over.append(name)
            continue
        if expected is None:
            source.carried[name] = shape
        source.add(name, piece)
    refuse_unexpected(source, left_over, drop)
    return source


def _is_mtp_tensor(name: str, model: ModelConfig) -> bool:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return match is not None and 0 <= int(match[1]) - model.shape.layers < declared_layers(model)


def read_carried(folder: Path, source: Source) -> None:
    """Add to `source` the MTP tensors that a conversion left in a file beside a Megatron checkpoint, if any."""
    if (folder / CARRIED_FILE).exists():
        for name, tensor in read_safetensors(folder / CARRIED_FILE).items():
            source.carry(name, tensor.shape, [Piece(full(tensor.shape), tensor.dtype, tensor.load)])


def hf_files(tensors: Mapping[str, PlannedTensor], writers: int = 1) -> dict[str, list[str]]:
    """The tensors' names by file: `model.safetensors`, or beyond 5 GB numbered files.

    Those are as small as 1 GB if that gives more of the `writers` one to write.
    """
    total = sum(tensor.size for tensor in tensors.values())
    file_size = _FILE_SIZE
    if total > _FILE_SIZE:
        file_size = min(_FILE_SIZE, max(_FILE_SIZE // 5, total // writers))
    files: list[list[str]] = [[]]
    used = 0
    for name, tensor in tensors.items():
        if used and used + tensor.size > file_size:
            files.append([])
            used = 0
        files[-1].append(name)
        used += tensor.size
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": names for number, names in enumerate(files, 1)}


def write_hf_index(folder: Path, tensors: Mapping[str, PlannedTensor], files: Mapping[str, Sequence[str]]) -> None:
    """Write the index of the `files` that `hf_files` gave, unless there is only one."""
    if len(files) == 1:
        return
    weight_map = {name: file_name for file_name, names in files.items() for name in names}
    index = {"metadata": {"total_size": sum(tensor.size for tensor in tensors.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_hf(folder: Path, tensors: Mapping[str, PlannedTensor]) -> None:
    """Write `model.safetensors`; or beyond 5 GB, numbered files and their index."""
    files = hf_files(tensors)
    for file_name, names in files.items():
        write_safetensors(folder / file_name, {name: tensors[name] for name in names})
    write_hf_index(folder, tensors, files)
