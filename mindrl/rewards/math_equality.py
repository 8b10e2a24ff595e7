"""Whether two formulas state the same answer. math-verify compares structures; numbers are compared here."""

import logging
import math
import re
from functools import lru_cache
from itertools import product
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify import verify

from mindrl.rewards.extraction import without_styles
from mindrl.rewards.formulas import sides, split_outside_brackets, words_in
from mindrl.rewards.latex import for_the_parser, without_unit_letter, without_units, wording, written_out
from mindrl.rewards.spellings import clock_time, number_readings

# It warns that its own time limits are off. The pool's limit is real: it ends the process.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_LONGEST_PARSED = 600
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_NAME = re.compile(
    r"(?:[A-Za-z]{1,4}|\\[A-Za-z]+(?:\{\w+\})?)(?:_\w|_\{[^{}]*\})?(?:\^\{[^{}]*\}|')?(?: ?\([a-z, ]+\))?"
)
# Dates, and ratios of three or more terms. The parser would subtract or divide.
_NOT_ARITHMETIC = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?/\d\d?/\d{4}|[^:]+(?::[^:]+){2,}")
_CHOICE_LABEL = re.compile(r"\([A-E]\) ?(?=[-\d\\])")


@lru_cache(maxsize=1024)
def parsed(formula: str, keep_case: bool = False) -> Any:
    """A tidied formula as a sympy object; None for words, and for what the parser cannot read."""
    if len(formula) > _LONGEST_PARSED or _NOT_ARITHMETIC.fullmatch(formula):
        return None
    if _DECIMAL.fullmatch(formula):
        return sympy.Float(formula, len(formula) + 15) if "." in formula else sympy.Integer(int(formula))
    if any(len(word) > 3 for word in words_in(formula)):  # as products of letters, anagrams would be equal
        return None
    try:
        return latex2sympy(
            for_the_parser(formula),
            is_real=True,
            normalization_config=_NORMALIZATION,
            conversion_config=ConversionConfig(lowercase_symbols=not keep_case),
        )
    except MemoryError:
        raise
    except Exception:  # the parser raises plain Exceptions
        return None


def _size(value: Any) -> float | None:
    """The base-10 logarithm of a constant's magnitude; None for zero and for what is no finite number."""
    magnitude = abs(value.evalf(20))
    return float(sympy.log(magnitude)) / math.log(10) if magnitude.is_Float and magnitude != 0 else None


def _constants(value: Any) -> list[Any]:
    if isinstance(value, sympy.MatrixBase):
        return [constant for entry in value for constant in _constants(entry)]
    if isinstance(value, sympy.Expr) and value.is_number:
        return [value]
    found = [constant for part in getattr(value, "args", ()) for constant in _constants(part)]
    return [sympy.Mul(*found, evaluate=False)] if isinstance(value, sympy.Mul) else found


def _decimal_places(key: Any, answer: Any) -> int:
    """Six, as math-verify has it, or as many as give the smallest number five significant digits."""
    sizes = [size for size in map(_size, _constants(key) + _constants(answer)) if size is not None]
    return min(max([6, *(4 - math.floor(size) for size in sizes)]), 5000)


def _same_constant(key: Any, answer: Any, places: int) -> bool:
    if key.has(sympy.Float) or answer.has(sympy.Float):
        return bool(abs((key - answer).evalf(30)) <= sympy.Rational(1, 2 * 10**places))
    difference = key.doit() - answer.doit()
    if difference.is_Rational:
        return bool(difference == 0)
    return bool(abs(difference.evalf(30)) < sympy.Rational(1, 10 ** (places + 40)))


def _differ_at_a_point(key: Any, answer: Any) -> bool:
    """A quick proof that two expressions differ. sympy's `simplify` can take many seconds to find none."""
    symbols = sorted(key.free_symbols | answer.free_symbols, key=str)
    if any(one.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Derivative, sympy.Limit) for one in (key, answer)):
        return False
    point = {symbol: sympy.Integer(2 + index) + sympy.Rational(3, 17 + index) for index, symbol in enumerate(symbols)}
    first, second = key.evalf(30, subs=point), answer.evalf(30, subs=point)
    gap, scale = abs(first - second), abs(first) + abs(second)
    return bool(gap.is_Float and scale.is_Float and gap > 1e-5 * scale and scale > 1e-100)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(sympy.oo, -sympy.oo)


def _with_imaginary_unit(value: Any) -> Any:
    letter = sympy.Symbol("i", real=True)
    return value.xreplace({letter: sympy.I}) if value.free_symbols == {letter} else value


def _same_value(key: str, answer: str) -> bool:
    letters = set(re.findall(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", key)))
    keep_case = any(letter.swapcase() in letters for letter in letters)  # M/m is not 1
    expected, given = parsed(key, keep_case), parsed(answer, keep_case)
    if expected is None or given is None:
        return False
    try:
        if expected == given:
            return not expected.has(sympy.zoo, sympy.nan)
        places = _decimal_places(expected, given)
        if _is_scalar(expected) and _is_scalar(given):
            expected, given = _with_imaginary_unit(expected), _with_imaginary_unit(given)
            if expected.is_number and given.is_number:
                # Two long decimals must agree as far as both go, short of a float's last digits.
                written = min(len(text.partition(".")[2]) if _DECIMAL.fullmatch(text) else 0 for text in (key, answer))
                return _same_constant(expected, given, max(places, min(written, 12)))
            if _differ_at_a_point(expected, given):
                return False
        return bool(verify(expected, given, places, places + 9, allow_set_relation_comp=True, timeout_seconds=None))
    except MemoryError:
        raise
    except Exception:  # sympy fails in many ways on nonsense, and nonsense is a wrong answer
        return False


def _readings(formula: str) -> list[str]:
    if not re.search(r"[A-Za-z]{2}", without_styles(formula)) or "\\text" not in formula:
        formula = without_styles(formula).strip()
    readings = number_readings(written_out(_CHOICE_LABEL.sub("", formula, count=1) if formula[:1] == "(" else formula))
    if re.fullmatch(r"\d+e[-+]\d", formula):  # 2e-1 may be twice Euler's number, less one
        readings.append(formula.replace("e", " e "))
    return readings


def _same_quantity(key: str, answer: str) -> bool:
    key, answer = without_units(key), without_units(answer)
    pairs = [(key, answer)]
    # A unit or a percent sign may be left out by one side. Where both have one, it counts.
    if (without_unit_letter(key) == key) != (without_unit_letter(answer) == answer):
        pairs.append((without_unit_letter(key), without_unit_letter(answer)))
    if ("%" in key) != ("%" in answer):
        pairs.append((key.replace("%", ""), answer.replace("%", "")))
    return any(_same_value(*readings) for one, other in pairs for readings in product(_readings(one), _readings(other)))


def _is_rounded(exact: str, rounded: str) -> bool:
    value, rounded = parsed(exact), without_units(rounded)
    if not (_DECIMAL.fullmatch(rounded) and _is_scalar(value) and value.is_number):
        return False
    gap = abs((value - parsed(rounded)).evalf())
    return bool(gap.is_Number and gap.is_finite and gap < 10.0 ** -len(rounded.partition(".")[2]))


def _right_side(formula: str) -> tuple[str | None, str]:
    """The first and last sides of `x = 2 + 3 = 5`. Anything else, such as `x = 1, y = 2`, is kept whole."""
    *before, last = sides(formula)
    if not before or any(len(split_outside_brackets(side, r"[;<>]|, |,(?!\d)|\\[lg]e ")) > 1 for side in before):
        return None, formula
    return before[0], last


def same_answer(key: str, answer: str, asks_for_ratio: bool = False) -> bool:
    """Whether `answer` states `key`. Both are tidied. Unless a ratio is asked for, `3:30` is a clock time."""
    if wording(key) == wording(answer):
        return True
    (key_name, key_value), (answer_name, answer_value) = _right_side(key), _right_side(answer)
    if key_name is None and len(sides(key)) == 1:
        answer = answer_value
    elif key_name and _NAME.fullmatch(key_name):
        if len(sides(answer)) == 1 or (answer_name and wording(answer_name) == wording(key_name)):
            key, answer = key_value, answer_value

    if len(estimate := split_outside_brackets(answer, r"\\approx")) == 2 and "\\approx" not in key:
        exact, rounded = estimate
        if same_answer(key, exact, asks_for_ratio):
            return True
        is_named = not exact or _NAME.fullmatch(exact) is not None
        return same_answer(key, rounded, asks_for_ratio) and (is_named or _is_rounded(exact, rounded))

    key_time, answer_time = (clock_time(without_styles(text).replace("  ", " ")) for text in (key, answer))
    if key_time and not asks_for_ratio:
        return answer_time is not None and key_time.same_as(answer_time)
    if answer_time and (answer_time.half or not answer_time.minutes):  # "at what hour?"
        return not (answer_time.minutes or answer_time.seconds) and key == str(answer_time.hours)
    return wording(key) == wording(answer) or _same_quantity(key, answer)


# Loads the LaTeX parser now, and not within the first sample's time limit.
parsed(r"\frac{1}{2}")
