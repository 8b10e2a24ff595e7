"""Digests that tell one model's weights from another's, from a part of every tensor.

They depend on the tensors' names and bytes only: not on paths or times, nor on which shard holds a tensor.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_64, xxh3_128_hexdigest

from checkpoint_convert.files.safetensors import read_safetensors
from checkpoint_convert.files.stored import StoredTensor
from checkpoint_convert.formats.blocks import BLOCKS_FILE, has_blocks
from checkpoint_convert.formats.hf import has_hf_weights, stored_tensors
from checkpoint_convert.formats.megatron_folder import iteration_folder
from checkpoint_convert.formats.mp_rank_files import rank_folders, read_rank_file
from checkpoint_convert.formats.torch_dist import stored_chunks
from checkpoint_convert.model_config import ModelConfig

# Stored fingerprints depend on these two. A tensor that holds several experts needs a window in each.
_WINDOW = 2**13
_LONGEST_GAP = 2**23

# In place of a count of windows: read every byte.
WHOLE = 0
_MOST_PARAMETERS_READ_WHOLE = 10**9
_WINDOWS_IN_ALL = 2**16
_READ_SIZE = 2**22
_THREADS = 16


def windows_per_tensor(model: ModelConfig) -> int:
    """How many stretches of each tensor to read; or `WHOLE`, for a small model."""
    shapes = model.tensor_shapes.values()
    if sum(map(math.prod, shapes)) <= _MOST_PARAMETERS_READ_WHOLE:
        return WHOLE
    return max(2, _WINDOWS_IN_ALL // len(shapes))


def _tensors(folder: Path) -> Iterator[tuple[str, StoredTensor]]:
    """Each stored tensor, under a name that no other has, for every format but torch_dist."""
    iteration = iteration_folder(folder)
    # Of a run's checkpoint, a node may hold only its ranks' files, without those that name the iteration.
    if rank_files := [*folder.glob("rank_*.safetensors"), *folder.glob("iter_*/rank_*.safetensors")]:
        for path in rank_files:
            yield from read_safetensors(path).items()
    elif iteration is None:
        if has_hf_weights(folder):
            yield from stored_tensors(folder, whole=False).items()
    elif has_blocks(iteration):
        for path in iteration.glob(f"rank_*/{BLOCKS_FILE}"):
            yield from read_safetensors(path).items()
    else:
        for rank in rank_folders(iteration):
            for index, chunk in enumerate(read_rank_file(rank, latent=False).chunks):
                yield from ((f"{rank.name}/{index}/{name}", tensor) for name, tensor in chunk.items())


def _places(folder: Path) -> Iterable[tuple[str, Path, range]]:
    """The name, file and byte range of each stored tensor."""
    iteration = iteration_folder(folder)
    if iteration and (iteration / ".metadata").exists():
        return stored_chunks(iteration)
    return ((name, one.path, range(one.offset, one.offset + one.span)) for name, one in _tensors(folder))


def _stretches(span: range, windows: int) -> list[range]:
    """The byte ranges of a tensor's `span` to read: all of it, or at least `windows` that are evenly spaced."""
    count = max(windows, len(span) // _LONGEST_GAP)
    if windows == WHOLE or count * _WINDOW >= len(span):
        return [span[start : start + _READ_SIZE] for start in range(0, len(span), _READ_SIZE)]
    # The middle of each of `count` equal parts.
    starts = ((2 * part + 1) * (len(span) - _WINDOW) // (2 * count) for part in range(count))
    return [span[start : start + _WINDOW] for start in starts]


def tensor_digests(folder: Path, windows: int) -> set[str]:
    """A digest of each stored tensor of the model in `folder`, of any format, that this machine has."""
    by_file: dict[Path, list[tuple[str, range]]] = defaultdict(list)
    for name, path, span in _places(folder.expanduser()):
        by_file[path].append((name, span))

    def of_file(path: Path) -> list[str]:
        found = []
        with open(path, "rb") as file:
            for name, span in by_file[path]:
                digest = xxh3_64(f"{name} {len(span)} ".encode())
                for stretch in _stretches(span, windows):
                    digest.update(os.pread(file.fileno(), len(stretch), stretch.start))
                found.append(digest.hexdigest())
        return found

    # On a network file system, small reads mostly wait.
    with ThreadPoolExecutor(_THREADS) as threads:
        return {digest for digests in threads.map(of_file, by_file) for digest in digests}


def combined_digest(digests: Iterable[str]) -> str:
    """One digest of many, whatever their order."""
    return xxh3_128_hexdigest("".join(sorted(digests)).encode())
