"""What every format gives: rows by their index, each parsed when it is asked for."""

import os
import re
import zlib
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import IO, Any

import numpy as np

from mindrl.errors import InputError
from mindrl.text_files import MIB

Fields = dict[str, Any]
# A prompt of a million tokens is about 4 MiB, and a chat with tool calls is 6 levels deep.
ROW_MIB, MOST_LEVELS = 16, 64


def too_large(where: str, most_mib: int = ROW_MIB) -> InputError:
    return InputError(f"{where} is larger than the limit of {most_mib} MiB for a row")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more deeply than the limit of {MOST_LEVELS} levels")


def changed(name: str) -> InputError:
    return InputError(f"{name} was changed on disk while the run was reading it; edit it only between runs")


def version(status: os.stat_result) -> tuple[int, int]:
    """What a write to a file changes."""
    return status.st_size, status.st_mtime_ns


def check_limits(value: Any, where: str, most_mib: int = ROW_MIB) -> None:
    level, size = [value], 0
    for _ in range(MOST_LEVELS + 1):
        size += sum(len(item) for item in level if isinstance(item, str | bytes))
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if size > most_mib * MIB:
            raise too_large(where, most_mib)
        if not holders:
            return
        level = [inner for holder in holders for inner in holder]
    raise too_deep(where)


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def lookup(fields: Fields, key: str, origin: str) -> Any:
    """The value of `key`, which may be spelled a little differently and may have dots for nested fields; or None."""
    if key in fields:
        return fields[key]
    alike = [name for name in fields if folded(name) == folded(key)]
    if len(alike) > 1:
        raise InputError(f"{origin} has both {alike[0]!r} and {alike[1]!r}, so {key} could be either")
    if alike:
        return fields[alike[0]]
    head, dot, rest = key.partition(".")
    inner = lookup(fields, head, origin) if dot else None
    return lookup(inner, rest, origin) if isinstance(inner, dict) else None


class Table(ABC):
    name: str
    # Whether every object has all the fields that any has, with null for those that it lacks.
    null_filled = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fields(self, index: int) -> Fields: ...

    def origin(self, index: int) -> str:
        return f"{self.name}:{index + 1}"


class ListedTable(Table):
    def __init__(self, name: str, rows: list[Fields]) -> None:
        self.name, self.rows = name, rows

    def __len__(self) -> int:
        return len(self.rows)

    def fields(self, index: int) -> Fields:
        return self.rows[index]


class TextTable(Table):
    """Only the rows' places are kept: (line, start, stop, CRC-32) for each."""

    def __init__(self, name: str, file: IO[bytes], places: Any) -> None:
        self.name, self.file, self.places = name, file, np.asarray(places, np.int64).reshape(-1, 4)

    def __del__(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return len(self.places)

    def origin(self, index: int) -> str:
        return f"{self.name}:{self.places[index, 0]}"

    def content(self, index: int) -> bytes:
        _, start, stop, checksum = self.places[index].tolist()
        content = os.pread(self.file.fileno(), stop - start, start)
        if zlib.crc32(content) != checksum:
            raise changed(self.name)
        return content
