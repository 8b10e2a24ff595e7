"""Users' text files, in whatever encoding they were saved; and our own, written whole or not at all."""

import codecs
import io
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mindrl.errors import InputError

log = logging.getLogger("mindrl")

MIB = 2**20
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"the file {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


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


def _beyond_ascii(file: IO[bytes]) -> bytes:
    """A sample of the lines that tell encodings apart."""
    file.seek(0)
    sample = bytearray()
    while len(sample) < MIB and (line := file.readline(MIB)):
        sample += b"" if line.isascii() else line
    return bytes(sample)


def _is_chinese(text: str) -> bool:
    """Accented letters may also be valid GB18030, where they become lone characters that are joined to a word."""
    runs = list(re.finditer(r"[^\x00-\x7f]+", text))
    lone = sum(
        len(run[0]) == 1
        and len(coded := run[0].encode("gb18030")) == 2
        and (coded[1] < 0xA1 or bool(re.search("[A-Za-z]", text[max(run.start() - 1, 0) : run.end() + 1])))
        for run in runs
    )
    return 2 * lone < sum(len(run[0]) for run in runs)


def _guess(file: IO[bytes], path: Path, remedy: str, warn: Callable[[str], None]) -> str:
    if (line := _first_fault(file, "utf-8")) is None:
        return "utf-8"
    sample = _beyond_ascii(file)
    as_utf8 = re.sub(r"[\x00-\x7f]", "", sample.decode("utf-8", "replace"))
    if 4 * as_utf8.count("\ufffd") < len(as_utf8):
        raise InputError(f"{path} is UTF-8, but line {line} has bytes that are not; mend that line")
    fitting = [name for name in ("gb18030", "cp1252") if _first_fault(file, name) is None]
    if not fitting:
        raise InputError(f"{path}:{line} is not UTF-8, GB18030 or cp1252 text; {remedy}")
    name = fitting[0] if _is_chinese(sample.decode("gb18030", "ignore")) else fitting[-1]
    warn(f"{path} is not UTF-8, and is read as {name}; if that is wrong, {remedy}")
    return name


def _encoding(file: IO[bytes], path: Path, stated: str | None, remedy: str, warn: Callable[[str], None]) -> str:
    head = file.read(256)
    name = next((name for mark, name in _MARKS.items() if head.startswith(mark)), stated)
    for order, high_bytes in (("le", head[1::2]), ("be", head[::2])):
        name = name or (f"utf-16-{order}" if 2 * high_bytes.count(0) > len(high_bytes) else None)
    if not name:
        return _guess(file, path, remedy, warn)
    if line := _first_fault(file, name):
        raise InputError(f"{path}:{line} is not {name} text; {remedy}")
    return codecs.lookup(name).name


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
        if name == "utf-8" and not head.startswith(codecs.BOM_UTF8) and (b"\n" in head or b"\r" not in head):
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
    temporary = path.with_name(path.name + ".partial")
    with open(temporary, "w", encoding="utf-8", errors="replace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
