"""Users' text files, in whatever encoding they were saved; and our own, written whole or not at all."""

import codecs
import io
import logging
import math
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
_ENCODINGS, _UTF_16 = ["utf_8", "gb18030", "cp1252"], ["utf_16_le", "utf_16_be"]
# The library's measure of garbled text. At its default, 0.2, most short Korean files pass for GB18030.
_MOST_CHAOS = 0.1
_SAMPLE_BYTES = 2**15
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{24})[\x01-\x7f]+([\x01-\x7f]{24})")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"the file {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _has_wide_characters(sample: bytes) -> bool:
    """Nearly any bytes are valid UTF-16, so it is a candidate only where zeros alternate with other bytes."""
    return bool(re.search(rb"([^\0]\0){4}", sample[:256]))


def _sample(file: IO[bytes]) -> bytes:
    """The start of the file with its long runs of ASCII shortened, since a data set may not fit in memory."""
    sample = b""
    while chunk := file.read(_SAMPLE_BYTES):
        if len(sample) >= _SAMPLE_BYTES:
            # Cut before a byte that cannot be inside a character: a zero in UTF-16, else a space or punctuation.
            if _has_wide_characters(sample):
                return sample[: sample.rfind(b"\0") // 2 * 2]
            return sample.rstrip(bytes(range(0x30, 0x100)))
        if chunk.isascii() and b"\0" not in chunk:  # as the expression would, but much faster
            chunk = chunk[:24] + chunk[24:][-24:]
        sample = _LONG_ASCII.sub(rb"\1\2", sample + chunk)
    return sample


def _detect_encoding(sample: bytes) -> str:
    """UTF-8 where the library places nothing, so that decoding names the line that is not."""
    matches = charset_normalizer.from_bytes(
        sample,
        steps=1,
        chunk_size=len(sample),
        cp_isolation=_UTF_16 if _has_wide_characters(sample) else _ENCODINGS,
        threshold=math.inf,  # or valid UTF-8 that is full of symbols would lose to cp1252
        preemptive_behaviour=False,  # a prompt that mentions `charset=...` declares nothing
    )
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8"
    for match in matches:  # the best comes first
        # Formulas in Chinese text count as chaos, but the library still recognises the language.
        if match.chaos < _MOST_CHAOS or "Chinese" in match.languages or match.encoding in _UTF_16:
            return match.encoding
    return "utf_8"


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark in a file's first 4 bytes declares."""
    name, _ = identify_sig_or_bom(head)
    return name if name in ("utf_8", "utf_16", "utf_32") else None


def _first_fault(file: IO[bytes], encoding: str) -> int | None:
    """The line of the first byte that is not of this encoding."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    file.seek(0)
    try:
        while chunk := file.read(MIB):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        return line + getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return None


def _encoding(file: IO[bytes], path: Path, stated: str | None, remedy: str, warn: Callable[[str], None]) -> str:
    declared = marked_encoding(file.read(4)) or stated
    file.seek(0)
    name = codecs.lookup(declared or _detect_encoding(_sample(file))).name
    is_unicode = name.startswith("utf")
    if line := _first_fault(file, name):
        raise InputError(
            f"{path}:{line} is not {name.upper() if is_unicode else name} text; mend that line, or {remedy}"
        )
    if not (declared or is_unicode):
        warn(f"{path} is not UTF-8, and is read as {name}; if that is wrong, {remedy}")
    return name


def open_as_utf8(
    path: Path, encoding: str | None = None, remedy: str = "save it as UTF-8", warn: Callable[[str], None] = log.warning
) -> IO[bytes]:
    """The file, or a temporary copy, with a newline at the end of each line. A byte-order mark beats `encoding`."""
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
