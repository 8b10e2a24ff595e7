"""A finished run's curves, from its folder, its metrics.jsonl or its log."""

import codecs
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindrl.data.formats.jsonl import read_records
from mindrl.errors import InputError

# By metric, then by step.
Curves = dict[str, dict[int, float]]
LOSS, THROUGHPUT, MEMORY = "lm loss", "throughput", "memo info"
GRAD_NORM, TIME = "grad norm", "time info"
# A baseline's names, with the metrics that they stand for, in order of preference.
_MEANINGS = {
    LOSS: ("critic/vf_loss", "vf_loss", "actor/loss", "actor/pg_loss"),
    THROUGHPUT: ("perf/tflops", "throughput per GPU (TFLOP/s/GPU)", "e2e_tps", "tokens/p/s"),
    MEMORY: ("perf/peak_memory_mb",),
    GRAD_NORM: ("actor/grad_norm",),
    TIME: ("elapsed time per iteration (ms)", "time/step"),
}
# Ray and Python's logging put their own prefixes first. A quote would begin a sample response.
_STEP_LINE = re.compile(r'[^"]{0,200}?\[[-\d :.,]+\] +iteration:? +(\d+) */ *\d+ *\|(.*)')
_MEMORY_LINE = re.compile(
    r'[^"]{0,200}?\[Rank (\d+)\] \(after (\d+) iterations\) memory \(MB\) \| allocated: (\S+) \| max allocated: (\S+)'
)


def metric_for(key: str, curves: Curves) -> str:
    return next((name for name in (key, *_MEANINGS.get(key, ())) if name in curves), key)


def scale_for(key: str, metric: str) -> float:
    """From the metric's unit to that of a baseline's name: `time info` is in milliseconds."""
    return 1000.0 if (key, metric) == (TIME, "time/step") else 1.0


def values_for(key: str, curves: Curves) -> dict[int, float]:
    """By step, in the unit of `key`. Empty if the run has no such curve."""
    metric = metric_for(key, curves)
    return {step: value * scale_for(key, metric) for step, value in curves.get(metric, {}).items()}


def memory_metric(rank: int, field: str) -> str:
    return f"rank/{rank}/{field}"


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _log_rows(path: Path, steps: bool = True) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as file:
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with open(path, encoding=encoding, errors="replace") as file:
        for line in file:
            if steps and (match := _STEP_LINE.match(line)):
                fields = (field.rpartition(":") for field in match[2].split("|"))
                yield {"step": int(match[1]), **{key.strip(): value for key, colon, value in fields if colon}}
            elif match := _MEMORY_LINE.match(line):
                names = (memory_metric(int(match[1]), f"{kind} memory") for kind in ("allocated", "max allocated"))
                yield {"step": int(match[2]), **dict(zip(names, match.groups()[2:], strict=True))}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix != ".jsonl":
        yield from _log_rows(path)
        return
    yield from read_records(path)
    if (log := path.with_name("train.log")).is_file():
        yield from _log_rows(log, steps=False)


def read_curves(path: Path) -> Curves:
    path = path / "metrics.jsonl" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    curves: Curves = defaultdict(dict)
    for row in _rows(path):
        if type(step := row.pop("step", None)) is not int:
            raise InputError(f"{path} has a line without a whole-number step")
        # A resumed run logs some steps twice, and the later line counts.
        for key, value in row.items():
            curves[key][step] = _number(value)
    if not curves:
        raise InputError(f"{path} holds no steps")
    return {key: dict(sorted(curve.items())) for key, curve in curves.items()}
