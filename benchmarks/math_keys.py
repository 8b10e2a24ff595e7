"""How the `math` verifier grades a dataset's keys: against themselves, other rows' keys, near misses and echoes.

Each file is JSON Lines. A row has a `question` or a `problem`, and an `answer`, a `final_answer` or a boxed `solution`.
"""

import argparse
import json
import random
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import print_table
from mindrl.rewards.extraction import boxed_answers
from mindrl.rewards.math_answers import math

FORMS = {
    "boxed": "So we get $\\boxed{{{}}}$.",
    "block": "<think>Let me see.</think><answer>{}</answer>",
    "line": "Let me see.\nAnswer: {}",
    "alone": "{}",
}
TRIALS = [*FORMS, "respelt", "solution", "other row", "near miss", "echo"]
SHOULD_MATCH = TRIALS[:-3]


class Row(NamedTuple):
    question: str
    key: str
    solution: str | None


class TimeLimit(BaseException):
    """Not an Exception, which the verifier would take for a wrong answer."""


def _stop(*unused: Any) -> None:
    raise TimeLimit


def _bare(key: str) -> str:
    return re.sub(r"(?<!\\)\$", "", key).strip().removesuffix(".")


def _near_misses(key: str, generator: random.Random) -> Iterator[str]:
    """The key with a digit changed; and if it is one expression, with the other sign and doubled."""
    if digits := list(re.finditer(r"\d", key)):
        at = generator.choice(digits).start()
        yield f"{key[:at]}{int(key[at]) % 9 + 1}{key[at + 1 :]}"
    if re.search(r"[1-9]", key) and not re.search(r"[,;=<>:]|\\(?:[lg]e|text|begin|pm|infty)|[a-z]{3} ", key):
        yield f"-({key})"
        yield f"2 \\cdot ({key})"


def _trials(row: Row, rows: list[Row], generator: random.Random) -> Iterator[tuple[str, str]]:
    key = _bare(row.key)
    for name, form in FORMS.items():
        yield name, form.format(key)
    # Equal text needs no parser. A factor of one shows whether the key's value is understood.
    if not re.search(r"[,;=<>:]|\\(?:[lg]e|text|mathrm|begin|pm)|(?<![\\a-z])[a-z]{3}", key):
        yield "respelt", FORMS["block"].format(f"\\frac{{2}}{{2}} \\cdot ({key})")
    if row.solution and boxed_answers(row.solution):
        yield "solution", row.solution
    if others := [other for other in generator.sample(rows, min(len(rows), 20)) if _bare(other.key) != key]:
        for form in ("boxed", "block"):
            yield "other row", FORMS[form].format(_bare(generator.choice(others).key))
    for miss in _near_misses(key, generator):
        yield "near miss", FORMS[generator.choice(list(FORMS))].format(miss)
    yield "echo", generator.choice([FORMS["block"], FORMS["alone"]]).format(row.question)


def _row(record: dict[str, Any]) -> Row:
    solution = record["solution"] if isinstance(record.get("solution"), str) else None
    key = record.get("final_answer", record.get("answer"))
    if key is None:
        key = boxed_answers(record["solution"])[-1]
    return Row(record.get("question") or record["problem"], str(key[0] if isinstance(key, list) else key), solution)


def _measure(path: Path, args: argparse.Namespace) -> list[Any]:
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    rows = list(map(_row, records))
    generator = random.Random(0)
    chosen = generator.sample(rows, min(len(rows), args.rows or len(rows)))
    tried, matched, unusable, late, slowest = Counter[str](), Counter[str](), 0, 0, 0.0
    for row in chosen:
        try:
            math("", row.key)
        except ValueError as error:
            unusable += 1
            if args.show:
                print(f"{path.name}: {error}")
            continue
        for trial, response in _trials(row, rows, generator):
            start, score = time.process_time(), 0.0
            try:
                signal.setitimer(signal.ITIMER_PROF, args.timeout)
                score = math(response, row.key, row.question)
            except TimeLimit:
                late += 1
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            seconds = time.process_time() - start
            slowest = max(slowest, seconds)
            tried[trial] += 1
            matched[trial] += int(score)
            if args.show and (bool(score) != (trial in SHOULD_MATCH) or seconds > args.timeout / 3):
                print(f"{path.name}: {trial}, {score:g} in {seconds:.1f} s: {row.key[:200]!r} <- {response[-200:]!r}")
    counts = [f"{matched[trial]}/{tried[trial]}" for trial in TRIALS]
    return [path.stem, len(chosen), unusable, *counts, late, slowest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, help="a seeded sample of each file, in place of all its rows")
    parser.add_argument("--timeout", type=float, default=5, help="CPU seconds for one response")
    parser.add_argument("--show", action="store_true", help="print each unexpected or slow grade")
    args = parser.parse_args()
    signal.signal(signal.SIGPROF, _stop)
    results = [_measure(path, args) for path in args.files]
    print_table(["set", "keys", "unreadable", *TRIALS, "time-outs", "slowest, s"], results)


if __name__ == "__main__":
    main()
