"""The `math` verifier: math-verify, after removing what only looks like an answer."""

import logging
import re
from fractions import Fraction
from typing import Any

from math_verify import parse, verify

# It warns that its own time limits are off. The pool's limit is real: it ends the process.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_OPERATOR = r"(?:\*\*|[-+*/^x\u00d7\u00f7\u2212\u00b7]|\\times|\\cdot|\\div)"
_ARITHMETIC = re.compile(rf"(?<![\d.,]){_NUMBER}(?:[ )]*{_OPERATOR}[ (]*-?{_NUMBER})+")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_CANDIDATE = rf"\$?-?{_NUMBER}\$?"
_ALTERNATIVES = re.compile(
    rf"(?<![\d.,]){_CANDIDATE}(?:(?:,? or (?:maybe |perhaps )?|[,;] (?:and )?|\s+){_CANDIDATE})+"
)
_ANNOUNCED = re.compile(rf"(?i)answer(?: is|:) *({_CANDIDATE})\.?(?=\s*(?:[a-z]|$))")


def _parse(text: str) -> list[Any]:
    return parse(text, parsing_timeout=None, raise_on_error=True)


def _squeezed(text: str) -> str:
    return re.sub(r"[\s$]", "", _LATEX_FRACTION.sub(r"\1/\2", text))


def _is_simple_fraction(text: str) -> bool:
    match = re.fullmatch(r"(\d{1,30})/(\d{1,30})", text)
    return match is not None and int(match[2]) > 1 and str(Fraction(int(match[1]), int(match[2]))) == text


def _without_echoes(response: str, question: str, answer: str) -> str:
    """Drop the question's sentences, and arithmetic on the question's numbers that is left undone."""
    for sentence in re.split(r"(?<=[.?!])\s+", question.strip()):
        if len(sentence.split()) > 3:
            response = response.replace(sentence, " ")
    given, squeezed_question = set(re.findall(_NUMBER, question)), _squeezed(question)

    def keep_or_drop(match: re.Match[str]) -> str:
        expression = _squeezed(match[0])
        is_result = expression in _squeezed(answer) or (
            _is_simple_fraction(expression) and expression not in squeezed_question
        )
        return match[0] if is_result or not set(re.findall(_NUMBER, match[0])) <= given else " ? "

    return _LATEX_FRACTION.sub(keep_or_drop, _ARITHMETIC.sub(keep_or_drop, response))


def _hedges(response: str, answer: str) -> bool:
    """Whether the response offers several numbers where one is wanted."""
    if not re.fullmatch(_CANDIDATE, answer):
        return False
    if boxed := re.findall(r"\\boxed\{\s*(-?" + _NUMBER + r")\s*\}", response.strip().rpartition("\n\n")[2]):
        return len(set(boxed)) > 1
    if len({number.strip("$") for number in _ANNOUNCED.findall(response)}) > 2:  # a second may be a correction
        return True
    for match in _ALTERNATIVES.finditer(response):
        candidates = {float(number.replace(",", "")) for number in re.findall(_NUMBER, match[0])}
        is_last = not re.search(r"\d", response[match.end() :])
        is_announced = re.search(
            r"(?i)answers?\W*(?:\w+\W+){0,3}$", response[max(match.start() - 40, 0) : match.start()]
        )
        is_one_number = re.fullmatch(r"\$?\d{1,3}( \d{3})+", match[0])
        if not is_one_number and len(candidates) > (1 if " or " in match[0] else 2) and (is_last or is_announced):
            return True
    return False


def _final_part(response: str) -> str:
    response = response.rpartition("</think>")[2]
    if len(tagged := re.findall(r"<answer>(.*?)</answer>", response, re.DOTALL)) == 1:
        return tagged[0]
    # GSM8K's two conventions for a final answer.
    return re.sub(r"(?m)^(?:####|A:) *(?=\$?-?\.?\d[^\n]*\s*\Z)", "The final answer is ", response)


def math(response: str, answer: Any, prompt: str = "") -> float:
    """1 when the response's final answer equals `answer`, or any of a list of answers."""
    if isinstance(answer, list):
        return max(math(response, one, prompt) for one in answer)
    answer = str(answer).strip()
    if re.fullmatch(rf"-?{_NUMBER}", answer):
        expected = _parse(answer)
    else:
        expected = _parse(answer if "\\boxed" in answer or answer.count("$") > 1 else f"\\boxed{{{answer}}}")
    if not expected:
        raise ValueError(f"cannot read the data's answer {answer[:80]!r} as mathematics")
    response = _without_echoes(_final_part(response), prompt, answer)
    if _hedges(response, answer):
        return 0.0
    return float(verify(expected, _parse(response), timeout_seconds=None, raise_on_error=True))


# Loads the LaTeX parser now, and not within the first sample's time limit.
_parse(r"\boxed{\frac{1}{2}}")
