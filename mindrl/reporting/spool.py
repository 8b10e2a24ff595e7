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
    """Yield a private folder, in which `open_log` makes its files within the block. `SpoolReader.close` removes it."""
    global _folder
    _folder = Path(tempfile.mkdtemp(prefix="mindrl-logs-"))
    try:
        yield _folder
    finally:
        _folder = None


def open_log(name: str) -> IO[bytes]:
    """Open the log `name` in this process's spool, to append to and read. Without a spool it is a temporary file."""
    return open(_folder / f"{name}.log", "a+b", 0) if _folder else tempfile.TemporaryFile("a+b", 0)


def redirect_own_output() -> None:
    """Send stdout and stderr to the spool, by file descriptor, which also catches C libraries and child processes."""
    with open_log(OWN_OUTPUT) as file:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), descriptor)
    # C's stdout would keep its last lines in a buffer, which dies with a killed process.
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setvbuf(stdout, None, _UNBUFFERED, 0)


def new_server_key() -> str:
    """A random API key for a server of the run's own. Only one rank knows it, so logs are searched for its form."""
    return f"mindrl-key-{secrets.token_hex(16)}"


def without_server_keys(text: str) -> str:
    """`text` with every key from `new_server_key` hidden."""
    return _SERVER_KEY.sub("<key>", text)


class SpoolReader:
    """Reads the spools of one node, and hides the secrets of that node's environment."""

    def __init__(self, recipe: Recipe, spools: list[Path]) -> None:
        self.spools = spools
        self.secrets = Secrets(recipe)
        self.files: list[tuple[Path, str, IO[bytes]]] = []

    def read(self, to_the_end: bool) -> list[tuple[Path, str, str]]:
        """The spool, the name and the new text of each log that has grown since the last call.

        An unfinished last line waits for a later call, unless `to_the_end`.
        """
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
        """Close the logs, and remove the spools."""
        for _, _, file in self.files:
            file.close()
        for folder in self.spools:
            shutil.rmtree(folder, ignore_errors=True)
