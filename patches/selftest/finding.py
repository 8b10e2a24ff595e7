"""The result of one check of a self-test."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """What was checked, how it went, and a line of detail for people."""

    name: str
    status: Literal["ok", "skipped", "FAIL"]
    detail: str = ""


def failure(name: str, error: Exception) -> Finding:
    """The finding of a check that raised `error`, with the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return Finding(name, "FAIL", f"{type(error).__name__}: {first_line}")
