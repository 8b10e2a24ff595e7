"""Writing large files without filling the page cache."""

import io
import os
from pathlib import Path
from typing import Any

_RELEASE_EVERY = 64 * 2**20


class _PassingThrough(io.FileIO):
    """Has the kernel write data out as it comes and then forget it.

    Otherwise a result would push its source out of the page cache.
    """

    unreleased = 0

    def write(self, data: Any) -> int:
        try:
            written = super().write(memoryview(data)[:_RELEASE_EVERY])
        except OSError as error:  # a full disk, which Python reports without the file
            raise OSError(error.errno, error.strerror, str(self.name)) from None
        self.unreleased += written
        if self.unreleased >= _RELEASE_EVERY and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self.unreleased = 0
        return written


def create_streaming(path: Path) -> io.BufferedWriter:
    """Open a new file for writing, whose content leaves the page cache as it is written."""
    return io.BufferedWriter(_PassingThrough(path, "w"))
