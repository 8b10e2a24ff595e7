"""A finished run's curves, from its folder, its metrics.jsonl or its log."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindrl.data.formats.jsonl import read_records
from mindrl.errors import InputError
from mindrl.text_files import marked_encoding, reading

# By metric, then by step.
Curves = dict[str, dict[int, float]]
# The names of the curves in MindSpeed's baselines.
LOSS = "lm loss"
THROUGHPUT = "throughput"
MEMORY = "memo info"
GRAD_NORM = "grad norm"
TIME = "time info"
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
_TERMINAL_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")


def metric_for(key: str, curves: Curves) -> str:
    """The run's metric that a baseline's name, such as `lm loss`, stands for; or else that name."""
    return next((name for name in (key, *_MEANINGS.get(key, ())) if name in curves), key)


def scale_for(key: str, metric: str) -> float:
    """The factor from a metric's unit to that of the baseline's name `key`: `time info` is in milliseconds."""
    return 1000.0 if (key, metric) == (TIME, "time/step") else 1.0


def values_for(key: str, curves: Curves) -> dict[int, float]:
    """The curve of a metric or of a baseline's name, by step and in the unit of `key`. Empty if the run has none."""
    metric = metric_for(key, curves)
    return {step: value * scale_for(key, metric) for step, value in curves.get(metric, {}).items()}


def memory_metric(rank: int, field: str) -> str:
    """The name of the curve that holds one field of a rank's memory lines."""
    return f"rank/{rank}/{field}"


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _log_lines(path: Path) -> Iterator[str]:
    """A log's lines, without the colours and no-break spaces that a terminal or a web page adds."""
    with reading(path):
        with open(path, "rb") as raw:
            encoding = marked_encoding(raw.read(4)) or "utf-8"
        # Other programs write to a log too, in any encoding. The lines that matter are ASCII.
        with open(path, encoding=encoding, errors="replace") as file:
            for line in file:
                yield re.sub(r"[^\S\n]", " ", _TERMINAL_CODE.sub("", line))


def _log_rows(path: Path, steps: bool = True) -> Iterator[dict[str, Any]]:
    """A row of metrics for each of a log's memory lines and, if `steps`, for each of its step lines."""
    ends_with_bar = False
    for line in _log_lines(path):
        if steps and (match := _STEP_LINE.match(line)):
            parts = match[2].split("|")
            if ends_with_bar and not line.endswith("\n"):
                parts.pop()  # a kill may have cut 6.5E-03 to 6.5
            ends_with_bar = line.rstrip().endswith("|")
            fields = (part.rpartition(":") for part in parts)
            yield {"step": int(match[1]), **{key.strip(): value for key, colon, value in fields if colon}}
        elif match := _MEMORY_LINE.match(line):
            rank, step, allocated, peak = match.groups()
            yield {
                "step": int(step),
                memory_metric(int(rank), "allocated memory"): allocated,
                memory_metric(int(rank), "max allocated memory"): peak,
            }


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() != ".jsonl":
        yield from _log_rows(path)
        return
    yield from read_records(path)
    log = path.with_name("train.log")
    if log.is_file():  # only it has the memory lines
        yield from _log_rows(log, steps=False)


def read_curves(path: Path) -> Curves:
    """The curves of a run's folder, a `.jsonl` file of metrics, or a log. A value that is no number becomes NaN."""
    path = path / "metrics.jsonl" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    curves: Curves = defaultdict(dict)
    for row in _rows(path):
        step = row.pop("step", None)
        if isinstance(step, float) and step.is_integer():  # as pandas writes it
            step = int(step)
        if type(step) is not int:
            raise InputError(f"{path} has a line without a whole-number step")
        # A resumed run logs some steps twice, and the later line counts.
        for key, value in row.items():
            curves[key][step] = _number(value)
    if not curves:
        raise InputError(f"{path} holds no steps")
    return {key: dict(sorted(curve.items())) for key, curve in curves.items()}
