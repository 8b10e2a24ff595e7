"""Folders that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush_to_disk(folder: Path, recursive: bool = True) -> None:
    for path in (*(folder.rglob("*") if recursive else ()), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def whole_or_nothing(destination: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `destination` once the block has succeeded."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        flush_to_disk(new)
        if destination.exists():
            destination.rename(old)
        new.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(scratch, ignore_errors=True)
