"""MindSpeed-RL's verifiers: its formats and its scores, with `math` judging whether an answer is right."""

import re
from typing import Any

from mindrl.rewards.extraction import boxed_answers
from mindrl.rewards.math_answers import math
from mindrl.rewards.text_answers import think_answer_format

_STEP_MARKERS = re.compile(r"\A\d+\.|\n[-*]|Step \d+:|(?:First|Second|Next|Finally),")


def boxed_accuracy(response: str, answer: Any, prompt: str = "") -> float:
    """Judges the last box alone."""
    boxes = boxed_answers(response)
    return math(f"\\boxed{{{boxes[-1]}}}", answer, prompt) if boxes else 0.0


def graded_accuracy(response: str, answer: Any, prompt: str = "") -> float:
    if not boxed_answers(response):
        return -1.0
    return 1.0 if boxed_accuracy(response, answer, prompt) else -0.5


def formatted_accuracy(response: str, answer: Any, prompt: str = "") -> float:
    """The response opens with <think>, and ends with an <answer> block that holds a box."""
    final = response.partition("</think>")[2].partition("<answer>")[2]
    is_formatted = response.startswith("<think>") and final.endswith("</answer>")
    return boxed_accuracy(final, answer, prompt) if is_formatted else 0.0


def answer_line_accuracy(response: str, answer: Any, prompt: str = "") -> float:
    """1 or -1, for the last `Answer:` line in the last 300 characters."""
    lines = re.findall(r"(?i)answer *:\s*(.+)", response[-300:])
    return 1.0 if lines and math(f"The final answer is {lines[-1]}", answer, prompt) else -1.0


def strict_format(response: str) -> float:
    boxes = boxed_answers(response)
    has_one_box = len(boxes) == 1 and boxes == boxed_answers(response.partition("<answer>")[2])
    return 1.0 if has_one_box and response == response.strip() and think_answer_format(response) else -0.5


def steps(response: str) -> float:
    return min(len(_STEP_MARKERS.findall(response)) / 3, 1.0)
