from typing import Literal, NamedTuple


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "skipped", "FAIL"]
    detail: str = ""


def failure(name: str, error: Exception) -> Finding:
    first_line = str(error).strip().partition("\n")[0]
    return Finding(name, "FAIL", f"{type(error).__name__}: {first_line}")
