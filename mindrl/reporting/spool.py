"""A rank's output on its own node, where it waits for the driver to take it.

It goes to files and not to pipes, so that a writer never blocks, and a crash loses nothing.
"""

import ctypes
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mindrl.config.schema import Recipe
from mindrl.config.secrets import Secrets

# The name of the log that holds a worker process's own stdout and stderr.
OWN_OUTPUT = "worker"
_BYTES_A_READ = 2**22
_UNBUFFERED = 2  # C's _IONBF
_SERVER_KEY = re.compile("mindrl-key-[0-9a-f]{32}")
_folder: Path | None = None


@contextmanager
def spool() -> Iterator[Path]:
    """A private folder for this process's logs. `SpoolReader.close` removes it."""
    global _folder
    _folder = Path(tempfile.mkdtemp(prefix="mindrl-logs-"))
    try:
        yield _folder
    finally:
        _folder = None


def open_log(name: str) -> IO[bytes]:
    """A file to append to, and to read back. Without a spool, nobody else reads it."""
    return open(_folder / f"{name}.log", "a+b", 0) if _folder else tempfile.TemporaryFile("a+b", 0)


def redirect_own_output() -> None:
    """By file descriptor, which also catches C libraries and child processes."""
    with open_log(OWN_OUTPUT) as file:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), descriptor)
    # C's stdout would keep its last lines in a buffer, which dies with a killed process.
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setvbuf(stdout, None, _UNBUFFERED, 0)


def new_server_key() -> str:
    """For a server of the run's own. Only one rank knows it, so logs are searched for its form."""
    return f"mindrl-key-{secrets.token_hex(16)}"


def without_server_keys(text: str) -> str:
    return _SERVER_KEY.sub("<key>", text)


class SpoolReader:
    """Reads the spools of one node, and hides the secrets of that node's environment."""

    def __init__(self, recipe: Recipe, spools: list[Path]) -> None:
        self.spools, self.secrets = spools, Secrets(recipe)
        self.files: list[tuple[Path, str, IO[bytes]]] = []

    def read(self, to_the_end: bool) -> list[tuple[Path, str, str]]:
        """(spool, name of the log, its new text)"""
        for folder in self.spools:
            for path in folder.glob("*.log"):
                self.files.append((folder, path.stem, open(path, "rb")))  # noqa: SIM115
                path.unlink()  # it may hold secrets, and must not outlast a killed run
        found = []
        for folder, name, file in self.files:
            lines = file.readlines(_BYTES_A_READ)
            if lines and not lines[-1].endswith(b"\n"):
                if to_the_end:
                    lines.append(b"\n")
                else:  # an unfinished line may end in half a secret
                    file.seek(-len(lines.pop()), os.SEEK_CUR)
            if text := b"".join(lines).decode(errors="replace"):
                found.append((folder, name, without_server_keys(self.secrets.hidden(text))))
        return found

    def close(self) -> None:
        for _, _, file in self.files:
            file.close()
        for folder in self.spools:
            shutil.rmtree(folder, ignore_errors=True)
