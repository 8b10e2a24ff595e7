"""Keys, numbers and clock times as datasets, spreadsheets and keyboards spell them. Nothing here imports sympy."""

import ast
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"

# Whole numbers, without their sign. A comma or a point before exactly three digits is taken as English writes it.
COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?:\.\d+)?")
POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})")
SPACE_GROUPS = re.compile(r"[1-9]\d{0,2}(?:[ _'\u2019]\d{3})+(?:[.,]\d+)?")
ONE_COMMA = re.compile(r"\d+,\d+")

_NO_VALUE = re.compile(r"(?i)nan|null|n/a|<na>|#(?:n/a|div/0|value|ref|name|num|null|error|spill)[!?]?|\W*")
_ARABIC_SEPARATORS = {"\u066b": ".", "\u066c": ","}
_QUOTED_LIST = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)
_CLOCK = re.compile(r"(?i)(\d{1,2})(?::([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.? ?m\.?)?")


def _ordinary_character(match: re.Match[str]) -> str:
    character = match[0]
    if character.isdecimal():
        return str(int(character))
    if character in _ARABIC_SEPARATORS:
        return _ARABIC_SEPARATORS[character]
    if unicodedata.category(character) == "Cf":  # zero-width spaces, direction marks
        return ""
    if unicodedata.decomposition(character).startswith(("<super>", "<sub>", "<fraction>")):
        return character  # NFKC would turn five squared into 52
    return unicodedata.normalize("NFKC", character)


def ordinary_characters(text: str) -> str:
    """`text` with full-width forms, any script's digits and no-break spaces in ASCII, and nothing invisible."""
    return unicodedata.normalize("NFC", re.sub(r"[^\x00-\x7f]", _ordinary_character, text))


def key_texts(answer: Any) -> list[str]:
    """Each right answer that a row's key lists, as text. A float 5.0 gives both `5.0` and `5`."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str) and _QUOTED_LIST.fullmatch(answer.strip()):  # a list that was saved in a CSV cell
        with suppress(ValueError, SyntaxError):
            answer = ast.literal_eval(answer.strip())
    if isinstance(answer, list | tuple):
        return [text for one in answer for text in key_texts(one)]
    if answer is None or answer != answer:  # NaN is how pandas stores an empty cell
        return []
    if isinstance(answer, float):
        written_out = format(Decimal(str(answer)), "f")
        return list(dict.fromkeys([written_out.removesuffix(".0"), str(answer)]))
    text = ordinary_characters(str(answer)).rstrip().lstrip(" \r\n")  # a form feed or a tab may be a broken \\frac
    return [text] if text else []


def is_missing_value(key: str) -> bool:
    """Whether a key is only punctuation, or what a spreadsheet leaves in a cell that has no value."""
    return key.isascii() and _NO_VALUE.fullmatch(key) is not None


def number_readings(text: str) -> list[str]:
    """What a number with separators may mean, likeliest first: `2,5` gives `2.5` and `2, 5`. Other text is kept."""
    if text.startswith("-"):
        sign, digits = "-", text[1:].lstrip()
    else:
        sign, digits = "", text.removeprefix("+")
    as_list = [sign + digits.replace(",", ", ")] if not re.search(r",0\d", digits) else []
    if COMMA_GROUPS.fullmatch(digits):
        return [sign + digits.replace(",", ""), *as_list]
    if POINT_GROUPS.fullmatch(digits):
        return [sign + digits.replace(".", "").replace(",", ".")]
    if SPACE_GROUPS.fullmatch(digits):
        return [sign + re.sub(r"[^\d.]", "", digits.replace(",", "."))]
    if ONE_COMMA.fullmatch(digits):
        return [sign + digits.replace(",", "."), *as_list]
    return [text]


class ClockTime(NamedTuple):
    """A time of day as it was written, on the 12-hour or the 24-hour clock."""

    hours: int
    minutes: int
    seconds: int
    # "a" or "p", where the text says a.m. or p.m.
    half: str | None

    def same_as(self, other: "ClockTime") -> bool:
        """Whether two times may be one: 7:00 p.m. is also 19:00, and 7:00."""
        if (self.minutes, self.seconds) != (other.minutes, other.seconds):
            return False
        if self.half and other.half:
            return self == other
        return self.hours == other.hours or self._hours_of_day() == other._hours_of_day()

    def _hours_of_day(self) -> int:
        if not self.half:
            return self.hours
        offset = 12 if self.half == "p" else 0
        return self.hours % 12 + offset


def clock_time(text: str) -> ClockTime | None:
    """The time that all of `text` spells, such as `7:05`, `07:05:00` or `7 pm`."""
    match = _CLOCK.fullmatch(text)
    if not match or not (match[2] or match[4]):
        return None
    half = match[4].lower() if match[4] else None
    return ClockTime(int(match[1]), int(match[2] or 0), int(match[3] or 0), half)
