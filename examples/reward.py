"""Your own reward.

mindrl train quickstart reward.verifiers=[examples/reward.py:last_number] run.dir=runs/reward
"""

import re


def last_number(response: str, answer: str) -> dict[str, float]:
    """1 if the last number is the answer, and a little for giving a number at all."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response.replace(",", ""))
    is_right = bool(numbers) and float(numbers[-1]) == float(answer.replace(",", ""))
    # `acc` decides eval/accuracy. It and any other number are logged, as reward/last_number/acc.
    return {"score": 1.0 if is_right else 0.1 * bool(numbers), "acc": float(is_right)}
