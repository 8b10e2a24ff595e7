"""Judging a run's curves by conditions, such as `max(token_mult_prob_error) < 1.1`."""

import math
import operator
import re
import statistics
from collections.abc import Callable

from mindrl.errors import InputError, nearest
from mindrl.reporting.baselines import Finding
from mindrl.reporting.curves import Curves, values_for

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
    if not (curve := values_for(key, curves)):
        raise _NoValue(f"the run has no {key}; {nearest(key, curves)}")
    values = list(curve.values())[int(start) if start else None : int(stop) if stop else None]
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
