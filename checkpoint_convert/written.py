"""The record of the files that mindrl wrote in a folder. It replaces and deletes no others."""

import hashlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePath

from checkpoint_convert.errors import CheckpointError

FORMAT_VERSION = 1
_HEADER = "mindrl_files_version"
# In place of a digest, for a file or folder that is still being written. It is known by its name alone.
GROWING = "growing"
_BLOCK = 2**16
_MOST_BLOCKS = 1024


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` in an OSError that names no file, such as a write's on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


def digest(path: Path) -> str | None:
    """A digest of a file's size and bytes, or of a link's text; None for anything else.

    It survives copying, which a time stamp does not. Beyond 64 MiB, evenly spaced blocks stand for the file.
    """
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    if not path.is_file():
        return None
    size = path.stat().st_size
    hasher = hashlib.sha256(b"%d " % size)
    with open(path, "rb") as file:
        for offset in range(0, size, max(_BLOCK, size // _MOST_BLOCKS)):
            file.seek(offset)
            hasher.update(file.read(_BLOCK))
    return hasher.hexdigest()[:32]


def leaves(path: Path) -> list[Path]:
    """The files, links and empty folders at or under `path`. Links are not followed."""
    children = sorted(path.iterdir()) if path.is_dir() and not path.is_symlink() else []
    if not children:
        return [path] if os.path.lexists(path) else []
    return [leaf for child in children for leaf in leaves(child)]


def remove_emptied(paths: Iterable[Path], top: Path) -> None:
    """Remove the folders below `top` that held `paths`, and now hold nothing."""
    folders = {parent for path in paths for parent in path.parents if top in parent.parents}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _as_lines(entries: Iterable[tuple[str, str]]) -> str:
    return "".join(json.dumps({"name": name, "digest": value}) + "\n" for name, value in entries)


class Record:
    """A file of JSON lines, each with the name and digest of a file in or below the same folder.

    A file that someone has changed since is no longer ours. Every path given or returned begins with `folder`.
    `say` tells the user of each file of theirs that is moved.
    """

    def __init__(self, file: Path, say: Callable[[str], None]) -> None:
        self.file = file
        self.folder = file.parent
        self.say = say
        self._digests: dict[str, set[str]] | None = None
        self._previous: Path | None = None
        # Trackers and the workers' logs write from threads of their own.
        self._lock = threading.RLock()

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _entries(self) -> dict[str, set[str]]:
        """The recorded digests by file name, read once. A name has two while its file is being replaced."""
        with self._lock:
            if self._digests is None:
                stored = list(self._read())
                self._digests = {}
                self._note(stored)
            return self._digests

    def _note(self, entries: Iterable[tuple[str, str]]) -> None:
        """Add (name, digest) pairs in memory. A real digest ends GROWING."""
        known = self._entries()
        for name, value in entries:
            known[name] = (known.get(name, set()) - {GROWING}) | {value}

    def _read(self) -> Iterator[tuple[str, str]]:
        """The (name, digest) pairs in the record's file."""
        if not os.path.lexists(self.file):
            return
        content = self.file.read_bytes() if self.file.is_file() else b""
        header, *lines = content.split(b"\n")
        try:
            version = json.loads(header)[_HEADER]
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(f"{self.file} is not the list of files that mindrl keeps there; move it") from None
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{self.file} has format version {version}; this release reads {FORMAT_VERSION}: upgrade mindrl"
            )
        for line in lines:
            # A kill or a full disk may have cut a line short. Its file then counts as someone else's.
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                name = PurePath(row["name"])
                if name.parts and not name.is_absolute() and ".." not in name.parts:
                    yield row["name"], str(row["digest"])

    def _rewrite(self) -> None:
        """Replace the record's file, atomically, with what is in memory."""
        entries = [(name, value) for name, values in self._entries().items() for value in sorted(values)]
        temporary = self.file.with_name(f".{self.file.name}.{secrets.token_hex(4)}.partial")
        try:
            with naming(self.file), open(temporary, "x") as file:
                file.write(json.dumps({_HEADER: FORMAT_VERSION}) + "\n" + _as_lines(entries))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.file)
        finally:
            temporary.unlink(missing_ok=True)

    def exists(self) -> bool:
        """Whether the record's own file has been written."""
        return os.path.lexists(self.file)

    def add(self, digests: Mapping[Path, str | None]) -> None:
        """Record files by their digests, or as GROWING. They need not be in place yet."""
        entries = [(self._name(path), value) for path, value in digests.items() if value]
        with self._lock:
            self._note(entries)
            if not self.exists():
                self._rewrite()
                return
            with naming(self.file), open(self.file, "r+b") as file:
                file.seek(-1, os.SEEK_END)
                ending = b"" if file.read(1) == b"\n" else b"\n"
                file.write(ending + _as_lines(entries).encode())

    def seal(self, path: Path) -> None:
        """Record a finished file, or the files of a finished folder, as they are now."""
        with self._lock:
            self.add({leaf: digest(leaf) for leaf in leaves(path)})
            if digest(path) is None:
                self._entries().pop(self._name(path), None)
                self._rewrite()

    def forget(self, paths: Iterable[Path], but: Mapping[Path, str | None] | None = None) -> None:
        """Drop all that is recorded at or under `paths`, except the digests in `but`."""
        gone = {PurePath(self._name(path)) for path in paths}
        with self._lock:
            known = self._entries()
            for name in list(known):
                recorded = PurePath(name)
                if gone.intersection((recorded, *recorded.parents)):
                    del known[name]
            self._note((self._name(path), value) for path, value in (but or {}).items() if value)
            self._rewrite()

    def owns(self, path: Path) -> bool:
        """Whether `path` exists, and is as we wrote it."""
        known = self._entries().get(self._name(path))
        if known and GROWING in known:
            return path.exists() and not path.is_symlink()
        return bool(known and digest(path) in known)

    def names(self, under: Path) -> list[Path]:
        """All that we wrote at or under a path, though it may have been changed or removed since."""
        with self._lock:
            paths = [self.folder / name for name in sorted(self._entries())]
        return [path for path in paths if path.is_relative_to(under)]

    def files(self, under: Path) -> list[Path]:
        """All that we own at or under a path."""
        return list(filter(self.owns, self.names(under)))

    def previous(self) -> Path:
        """The path of a new `previous/N`, and the same one from then on. The folder is not made yet."""
        if self._previous is None:
            # If a user's file has the name `previous`, then `previous_2`, and so on.
            parents = (self.folder / (f"previous_{number}" if number > 1 else "previous") for number in count(1))
            parent = next(path for path in parents if path.is_dir() or not os.path.lexists(path))
            numbered = (parent / str(number) for number in count(1))
            self._previous = next(path for path in numbered if not os.path.lexists(path))
        return self._previous

    def place_aside(self, path: Path) -> Path:
        """A free place for `path` in `previous/N`."""
        name = path.relative_to(self.folder)
        top = self.folder / name.parts[0]
        if top != path and top.is_dir() and top.stat().st_dev != self.folder.stat().st_dev:
            # A link to a larger disk. What is there stays there.
            return Record(top / self.file.name, self.say).place_aside(path)
        if os.path.lexists(self.previous() / name):
            self._previous = None
        return self.previous() / name

    def move_out_of_the_way(self, path: Path, move: Callable[[Path, Path], object] | None = None) -> None:
        """Move what we do not own to `previous/N`, and say so. `move` takes the place of `shutil.move`."""
        with self._lock:
            place = self.place_aside(path)
            place.parent.mkdir(parents=True, exist_ok=True)
            (move or shutil.move)(path, place)
        self.say(f"{path} was in the way, and is not as mindrl wrote it; it is now {place}")

    def make_folder(self, folder: Path) -> None:
        """Make `folder`, even where a file has its name or a parent's."""
        for path in (*reversed(folder.parents), folder):
            if self.folder in path.parents and os.path.lexists(path) and not path.is_dir():
                self.move_out_of_the_way(path)
        folder.mkdir(parents=True, exist_ok=True)

    def claim(self, path: Path) -> Path:
        """Make `path` ours to write, as a file or a folder, and return it. `seal` it when it is finished."""
        with self._lock:
            self.make_folder(path.parent)
            if os.path.lexists(path) and not self.owns(path):
                self.move_out_of_the_way(path)
            if GROWING not in self._entries().get(self._name(path), ()):
                self.add({path: GROWING})
        return path
