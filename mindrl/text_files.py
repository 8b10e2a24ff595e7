"""Users' text files, in whatever encoding they were saved; and our own, written whole or not at all."""

import codecs
import io
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom

from mindrl.errors import InputError

log = logging.getLogger("mindrl")

MIB = 2**20
# With more candidates, the library takes cp1252's £ for cp1250's Ł.
_ENCODINGS = ["utf_8", "gb18030", "cp1252", "utf_16_le", "utf_16_be"]
# The library's limit on garbled text. At its default, 0.2, most short Korean files pass for GB18030.
_MOST_CHAOS = 0.1
_SAMPLE_BYTES = 2**15
# After an even number of bytes, of which the last is below "0", a character ends in all of these encodings.
_WHOLE_CHARACTERS = re.compile(rb"(?:..)*.[\0-/]", re.DOTALL)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an OSError into an InputError that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"the file {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark in a file's first 4 bytes declares."""
    name, _ = identify_sig_or_bom(head)
    return name if name in ("utf_8", "utf_16", "utf_32") else None


def _first_fault(file: IO[bytes], encoding: str) -> int | None:
    """The number of the line with the first byte that does not decode, or None if all of them do."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    file.seek(0)
    try:
        while chunk := file.read(MIB):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        return line + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return None


def _sample(file: IO[bytes]) -> bytes:
    """The first line and the next ones that are not plain ASCII, since a dataset may not fit in memory."""
    file.seek(0)
    sample = file.readline(1024)
    while line := file.readline(1024):
        if not line.isascii() or b"\0" in line:
            sample += line
        if len(sample) > _SAMPLE_BYTES:
            whole = _WHOLE_CHARACTERS.match(sample)
            return whole[0] if whole else sample
    return sample


def _encoding(file: IO[bytes], path: Path, stated: str | None, remedy: str, warn: Callable[[str], None]) -> str:
    """The encoding that is declared, or UTF-8 if the file is that, or else the library's choice."""
    head = file.read(4)
    declared = marked_encoding(head) or stated
    name = codecs.lookup(declared or "utf-8").name
    line = _first_fault(file, name)
    # English in UTF-16 is valid UTF-8 too, but no text begins with NUL.
    if not declared and (line or b"\0" in head):
        match = charset_normalizer.from_bytes(
            _sample(file),
            steps=1,
            chunk_size=_SAMPLE_BYTES,
            threshold=_MOST_CHAOS,
            cp_isolation=_ENCODINGS,
            preemptive_behaviour=False,  # a prompt that mentions `charset=...` declares nothing
            enable_fallback=False,
        ).best()
        if match is None:
            raise InputError(f"{path}:{line or 1} is not UTF-8 text; mend that line, or {remedy}")
        name = codecs.lookup(match.encoding).name
        line = _first_fault(file, name)
    is_unicode = name.startswith("utf")
    if line:
        raise InputError(
            f"{path}:{line} is not {name.upper() if is_unicode else name} text; mend that line, or {remedy}"
        )
    if not (declared or is_unicode):
        warn(f"{path} is not UTF-8, and is read as {name}; if that is wrong, {remedy}")
    return name


def open_as_utf8(
    path: Path, encoding: str | None = None, remedy: str = "save it as UTF-8", warn: Callable[[str], None] = log.warning
) -> IO[bytes]:
    """The file as UTF-8 with no mark and a newline after each line: itself, or else a temporary copy.

    A byte-order mark beats `encoding`. `remedy` ends the warning for a guessed encoding, and the error for a wrong one.
    """
    with reading(path):
        file = open(path, "rb")  # noqa: SIM115
        try:
            name = _encoding(file, path, encoding, remedy, warn)
        except BaseException:
            file.close()
            raise
        file.seek(0)
        head = file.read(MIB)
        file.seek(0)
        ends_lines_with_cr = b"\r" in head.partition(b"\n")[0].rstrip(b"\r")
        if name == "utf-8" and not head.startswith(codecs.BOM_UTF8) and not ends_lines_with_cr:
            return file
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with io.TextIOWrapper(file, name) as text:
            copy.write(text.read(1).removeprefix("\ufeff").encode())
            while chunk := text.read(MIB):
                copy.write(chunk.encode())
        copy.seek(0)
        return copy


def read_text(path: Path, most_mib: int, warn: Callable[[str], None] = log.warning) -> str:
    """The text of a small file, with "\\n" as its line end."""
    with reading(path):
        if path.stat().st_size > most_mib * MIB:
            raise InputError(f"{path} is larger than the limit of {most_mib} MiB for such a file")
    with open_as_utf8(path, warn=warn) as file:
        return file.read().decode().replace("\r\n", "\n")


def write_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text`, as UTF-8. On an OSError, which names `path`, the folder is as it was."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with open(temporary, "x", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
