"""Verifiers for tests."""

import asyncio
import os
import time


def digits(response):
    return sum(map(str.isdigit, response)) / 4


def constant(response):
    return 1.0


def by_prompt(prompt, response):
    """Flat, unless the first number of the sum is even."""
    return digits(response) if int(prompt.split()[2]) % 2 == 0 else 0.0


def scripted(response, row):
    """Does what the response says."""
    if response == "hang":
        time.sleep(1000)
    if response == "crash":
        os._exit(7)
    if response == "hog":
        return len(bytearray(2**31))
    if response == "raise":
        raise KeyError("oops")
    return {"nan": float("nan"), "none": None, "list": [1, 2], "no score": {"acc": 1}, "text": "1"}.get(response, 1.0)


async def with_extras(prompt, answer, row, bonus=0):
    await asyncio.sleep(0)
    return {"score": row["worth"] + bonus, "answer_length": len(answer), "note": prompt}


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(data_source == "sums" and solution_str == ground_truth) * extra_info["weight"]


def from_environment(response):
    return float(os.environ["MINDRL_TEST_REWARD"])


def wrong_argument(completion):
    return 0
