"""A finished run's curves, from its folder, its metrics.jsonl or its log."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindrl.data.jsonl import read_jsonl
from mindrl.errors import InputError

# By metric, then by step.
Curves = dict[str, dict[int, float]]
_STEP_LINE = re.compile(r"\s*\[[-\d :.,]+\] +iteration:? +(\d+) */ *\d+ *\|(.*)")


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _log_rows(path: Path) -> Iterator[dict[str, Any]]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            if match := _STEP_LINE.match(line):
                fields = (field.rpartition(":") for field in match[2].split("|"))
                yield {"step": int(match[1]), **{key.strip(): value for key, colon, value in fields if colon}}


def read_curves(path: Path) -> Curves:
    path = path / "metrics.jsonl" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    curves: Curves = defaultdict(dict)
    for row in (row for _, _, row in read_jsonl(path)) if path.suffix == ".jsonl" else _log_rows(path):
        if type(step := row.pop("step", None)) is not int:
            raise InputError(f"{path} has a line without a whole-number step")
        # A resumed run logs some steps twice, and the later line counts.
        for key, value in row.items():
            curves[key][step] = _number(value)
    if not curves:
        raise InputError(f"{path} holds no steps")
    return {key: dict(sorted(curve.items())) for key, curve in curves.items()}
