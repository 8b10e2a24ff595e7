"""Verifiers that compare text."""

import re
from typing import Any

from mindrl.rewards.extraction import boxed_answers, final_answer

_THINK_THEN_ANSWER = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def _normalized(text: Any) -> str:
    return " ".join(str(text).casefold().split()).rstrip(".")


def exact_match(response: str, answer: Any) -> float:
    """Ignores letter case, spacing and a final full stop. `answer` may list several that are right."""
    return float(
        _normalized(final_answer(response)) in map(_normalized, answer if isinstance(answer, list) else [answer])
    )


def multiple_choice(response: str, answer: Any) -> float:
    """`answer` is a letter from A to J. Naming several letters earns nothing."""
    expected = str(answer).strip().strip("().").upper()
    if not re.fullmatch("[A-J]", expected):
        raise ValueError(f"the data's answer {answer!r} is not a letter from A to J")
    text = final_answer(response)
    if announced := list(re.finditer(r"(?i)\b(?:answer|option|choice)(?: is)?[:\s*]+", text)):
        text = text[announced[-1].end() :]
    letter = r"[(*]*([A-J])[)*]*(?![\w'])"
    chosen = re.match(rf"\s*(?:\\text\{{)?{letter}(?P<more>\s*(?:[,/&]|,? ?or |,? ?and )\s*{letter})?", text)
    is_word = chosen is not None and re.match(r"\s*[AI] (?!is\b|because\b)[a-z]", text) and not announced
    if not chosen or chosen["more"] or is_word or len(set(boxed_answers(response.rpartition("</think>")[2]))) > 1:
        return 0.0
    return float(chosen[1] == expected)


def think_answer_format(response: str) -> float:
    """One <think> block, then one <answer> block, and nothing else."""
    return float(all(response.count(tag) == 1 for tag in _TAGS) and _THINK_THEN_ANSWER.fullmatch(response) is not None)


def length(response_tokens: int, max_new_tokens: int, target: int = 0) -> float:
    """1 up to `target` tokens, falling evenly to 0 at the length limit."""
    return 1 - max(response_tokens - target, 0) / max(max_new_tokens - target, 1)
