"""Judging a run's curves against a baseline, and by conditions."""

import json
import math
import operator
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from checkpoint_convert.model_config import read_json
from mindrl.errors import InputError, nearest
from mindrl.reporting.curves import Curves

LOSS = "lm loss"
# Below this, a loss is rounding noise: GRPO's is 0 in theory whenever its advantages cancel.
NOISE_FLOOR = 1e-6
_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
}
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "<": operator.lt, ">": operator.gt}
_TERM = re.compile(r"(\w+)\(\s*([^()\[\]]+?)\s*(?:\[(-?\d*):(-?\d*)\])?\s*\)")


class Finding(NamedTuple):
    status: str  # ok, FAIL or skipped
    text: str


def _metric(key: str, curves: Curves) -> str:
    if key == LOSS and key not in curves:
        return "critic/vf_loss" if "critic/vf_loss" in curves else "actor/loss"
    return key


def _compare_curve(key: str, expected: Sequence[float], curves: Curves, tolerance: float) -> Finding:
    metric = _metric(key, curves)
    label = key if metric == key else f"{key} ({metric})"
    if metric not in curves:
        return Finding("FAIL", f"{label}: the run has no such curve")
    for step, wanted in enumerate(expected, 1):
        found = curves[metric].get(step)
        if found is None:
            return Finding("FAIL", f"{label}: the run has no step {step}, and the baseline has {len(expected)} steps")
        if not abs(found - wanted) <= max(tolerance * abs(wanted), NOISE_FLOOR):
            return Finding(
                "FAIL", f"{label}: step {step} is {found:.6g}, not within {tolerance * 100:g}% of {wanted:.6g}"
            )
    return Finding("ok", f"{label}: {len(expected)} steps within {tolerance * 100:g}%")


def compare_baseline(path: Path, curves: Curves, tolerance: float) -> list[Finding]:
    findings = []
    for key, expected in read_json(path).items():
        if not isinstance(expected, list) or not all(type(v) in (int, float) and math.isfinite(v) for v in expected):
            raise InputError(f"{path}: {key!r} must be a list of finite numbers, one for each step")
        skipped = Finding("skipped", f"{key}: the baseline's list is empty")
        findings.append(_compare_curve(key, expected, curves, tolerance) if expected else skipped)
    return findings


def record_baseline(path: Path, curves: Curves) -> None:
    """Rewrite the curves that the baseline has; a new one gets the loss and the gradient norm."""
    baseline: dict[str, list[float]] = (
        read_json(path) if path.exists() else {LOSS: [0], "actor/grad_norm": [0], "throughput": [], "memo info": []}
    )
    for key in (key for key, old in baseline.items() if old):
        values = [value for step, value in curves.get(_metric(key, curves), {}).items() if step > 0]
        if not values or not all(map(math.isfinite, values)):
            raise InputError(f"cannot record {key!r}: the run's curve is missing or not finite")
        baseline[key] = [float(f"{value:.6g}") for value in values]
    path.write_text("{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in baseline.items()) + "\n}\n")


class _NoValue(Exception):
    pass


def _value(text: str, curves: Curves) -> float:
    match = _TERM.fullmatch(text)
    if not match:
        try:
            return float(text)
        except ValueError:
            raise InputError(f"cannot read {text!r}; write a number, or such as mean(reward/mean[-5:])") from None
    reduction, key, start, stop = match.groups()
    if reduction not in _REDUCTIONS:
        raise InputError(f"unknown function {reduction!r}; {nearest(reduction, _REDUCTIONS)}")
    if (metric := _metric(key, curves)) not in curves:
        raise _NoValue(f"the run has no {key}; {nearest(key, curves)}")
    values = list(curves[metric].values())[int(start) if start else None : int(stop) if stop else None]
    if not values or not all(map(math.isfinite, values)):
        raise _NoValue(f"{key} is {'not finite' if values else 'empty'} there")
    return _REDUCTIONS[reduction](values)


def check_condition(condition: str, curves: Curves) -> Finding:
    parts = [part.strip() for part in re.split(f"({'|'.join(_COMPARISONS)})", condition)]
    if len(parts) != 3:
        raise InputError(f"{condition!r} is not a condition; write such as 'max(token_mult_prob_error) < 1.1'")
    try:
        left, right = _value(parts[0], curves), _value(parts[2], curves)
    except _NoValue as reason:
        return Finding("FAIL", f"{condition}: {reason}")
    return Finding(
        "ok" if _COMPARISONS[parts[1]](left, right) else "FAIL", f"{condition}: {left:.6g} {parts[1]} {right:.6g}"
    )
