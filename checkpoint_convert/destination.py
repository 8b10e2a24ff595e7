"""Outputs that appear whole or not at all, beside whatever else their folder holds."""

import fcntl
import filecmp
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from checkpoint_convert.unrecorded import is_model_file
from checkpoint_convert.written import Record, digest, leaves, naming, remove_emptied

# In a scratch folder: it holds that folder's name, and is locked for as long as the writer lives.
_LOCK = "mindrl.lock"
# A loader opens one of these first, so one that is left over would be read in place of the new weights.
_ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "latest_checkpointed_iteration.txt")
# Nothing loads without these. They are the first to go and the last to come, so that no mixture ever loads.
_CONFIGS = ("config.json", "adapter_config.json")


def flush_to_disk(folder: Path, recursive: bool = True) -> None:
    """Call fsync on `folder`, and if `recursive` on everything under it first."""
    contents = list(folder.rglob("*")) if recursive else []
    for path in (*contents, folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with naming(path):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_abandoned(scratch: Path) -> bool:
    """Whether a scratch folder is ours, and its writer dead. Raises OSError if the writer still holds the lock."""
    if (scratch / _LOCK).is_file():
        with open(scratch / _LOCK, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock.read() == os.fsencode(scratch.name)
    # Earlier releases had no lock. Their `old` may hold a user's files, so a folder with one stays.
    new = scratch / "new"
    if not re.search(r"\.partial-[a-z0-9_]{8}$", scratch.name) or list(scratch.iterdir()) != [new]:
        return False
    return all(path.is_dir() or is_model_file(path.relative_to(new)) for path in leaves(new))


def remove_abandoned(destination: Path) -> None:
    """Remove the scratch folders that killed writers of `destination` have left."""
    destination = destination.resolve()
    for scratch in destination.parent.glob(f".{glob.escape(destination.name)}.partial-*"):
        with suppress(OSError):  # its writer is alive, or we cannot tell
            if not scratch.is_symlink() and _is_abandoned(scratch):
                _remove_scratch(scratch)


def _remove_scratch(scratch: Path) -> None:
    """Remove the lock last, so that what a kill leaves here is still known as ours."""
    for path in (scratch / "new", scratch / "old", scratch):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _scratch_folder(destination: Path) -> Iterator[Path]:
    """Yield a hidden, locked folder beside `destination`, and remove it afterwards."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    try:
        with open(scratch / _LOCK, "wb", buffering=0) as lock:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(os.fsencode(scratch.name))
            yield scratch
    finally:
        _remove_scratch(scratch)


def _is_same_file(path: Path, other: Path) -> bool:
    return not path.is_symlink() and path.is_file() and other.is_file() and filecmp.cmp(path, other, shallow=False)


def _replace_files(scratch: Path, destination: Path, record: Record, doubtful: Collection[Path]) -> None:
    """Exchange the files of ours in `destination` for those in `scratch`. No other file is deleted."""
    new = scratch / "new"
    sources = {destination / path.relative_to(new): path for path in leaves(new)}
    old = record.files(destination)
    for folder in sorted({path.parent for path in sources}):
        record.make_folder(folder)
    must_be_free = {*sources, *doubtful, *(destination / name for name in _ENTRY_FILES)}
    for path in sorted(must_be_free.difference(old)):
        if path in sources and _is_same_file(path, sources[path]):
            old.append(path)
        elif os.path.lexists(path):
            record.move_out_of_the_way(path)
    digests = {path: digest(source) for path, source in sources.items()}
    record.add(digests)

    # The old files go out and the new come in by renames, which a failure undoes.
    (scratch / "old").mkdir()
    old.sort(key=lambda path: path.name not in _CONFIGS)
    moves = [(path, scratch / "old" / str(number)) for number, path in enumerate(old)]
    moves += [(sources[path], path) for path in sorted(sources, key=lambda path: path.name in _CONFIGS)]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise
    remove_emptied(old, destination)
    record.forget([destination], but=digests)


@contextmanager
def whole_or_nothing(destination: Path, record: Record, doubtful: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a hidden folder whose files go to `destination` once the block has succeeded.

    They replace the files there that `record` owns. Any other file stays, unless it is in their way or is among
    `doubtful`: then it is moved to `previous/N`. `record` lies in `destination` or above it.
    """
    remove_abandoned(destination)
    with naming(destination), _scratch_folder(destination.resolve()) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        if os.path.lexists(destination):
            flush_to_disk(new)
            _replace_files(scratch, destination, record, doubtful)
            return
        if record.folder == destination:
            Record(new / record.file.name, record.say).add({path: digest(path) for path in leaves(new)})
        else:
            record.forget([destination], but={destination / p.relative_to(new): digest(p) for p in leaves(new)})
        flush_to_disk(new)
        new.rename(destination)
