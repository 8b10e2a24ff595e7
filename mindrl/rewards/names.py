"""The built-in verifiers, by the names that recipes use."""

_MATH, _TEXT, _MINDSPEED = (f"mindrl.rewards.{module}" for module in ("math_answers", "text_answers", "mindspeed"))

VERIFIERS = {
    "math": f"{_MATH}:math",
    "exact_match": f"{_TEXT}:exact_match",
    "multiple_choice": f"{_TEXT}:multiple_choice",
    "length": f"{_TEXT}:length",
    "format": f"{_TEXT}:think_answer_format",
}
