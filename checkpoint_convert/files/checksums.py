"""Checksums of what mindrl saves.

A tensor has one for each block of its bytes, stored in its own file, so a rank verifies only the blocks that it reads.
A checkpoint's small files have one each, in `checksums.json`.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.model_config import read_json

# Both are part of the stored format.
BLOCK_SIZE = 2**20
_DIGITS = 16
CHECKSUMS_FILE = "checksums.json"
_VERSION = 1


def block_checksums(data: memoryview) -> str:
    """The checksums of all blocks of `data`, joined."""
    return "".join(xxh3_64_hexdigest(data[start : start + BLOCK_SIZE]) for start in range(0, len(data), BLOCK_SIZE))


def checksums_length(size: int) -> int:
    """The length of what `block_checksums` gives for `size` bytes."""
    return -(-size // BLOCK_SIZE) * _DIGITS


def block_matches(data: memoryview, block: int, checksums: str) -> bool:
    """Whether block number `block` of `data` has its checksum in `checksums`, as `block_checksums` gave them."""
    found = xxh3_64_hexdigest(data[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE])
    return found == checksums[block * _DIGITS : (block + 1) * _DIGITS]


def file_checksum(path: Path) -> str:
    """One checksum of a whole small file."""
    return xxh3_64_hexdigest(path.read_bytes())


def write_checksums(folder: Path, files: Iterable[Path]) -> None:
    """Write the `checksums.json` of `folder`, for these files in it."""
    checksums = {path.relative_to(folder).as_posix(): file_checksum(path) for path in sorted(files)}
    (folder / CHECKSUMS_FILE).write_text(json.dumps({"version": _VERSION, "xxh3_64": checksums}, indent=1))


def read_checksums(folder: Path) -> dict[str, str]:
    """Each small file's checksum, by its name in `folder`. Empty if the folder has no such list."""
    if not (folder / CHECKSUMS_FILE).is_file():
        return {}
    listed = read_json(folder / CHECKSUMS_FILE).get("xxh3_64")
    return listed if isinstance(listed, dict) else {}


def check_small_files(folder: Path) -> None:
    """Raise if a file of a run's checkpoint, other than its tensors, is not as it was saved. Other folders pass."""
    if not (folder / "mindrl_format.json").exists():
        return
    for name, checksum in read_checksums(folder).items():
        path = folder / name
        if not path.is_file() or file_checksum(path) != checksum:
            fault = "is damaged or was edited: its checksum does not match" if path.is_file() else "is missing"
            raise CheckpointError(f"{path} {fault} (to accept a deliberate change, delete {folder / CHECKSUMS_FILE})")
