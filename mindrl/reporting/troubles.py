"""The usual troubles of an RL run, as its curves show them, each with the setting to change."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from mindrl.reporting.curves import Curves


class Trouble(NamedTuple):
    """Something wrong with a run: what its curves show, and what to change."""

    name: str
    evidence: str
    remedy: str


def ends(curves: Curves, metric: str) -> tuple[float, float]:
    """A metric's mean at the start of a run and at its end, or NaN without any finite value.

    Each mean is over a tenth of the values, or up to five if that is more.
    """
    values = [value for value in curves.get(metric, {}).values() if math.isfinite(value)]
    count = max(len(values) // 10, min(len(values) // 2, 5), 1)
    return (fmean(values[:count]), fmean(values[-count:])) if values else (math.nan, math.nan)


def troubles(curves: Curves) -> Iterator[Trouble]:
    """The troubles that a run's curves show. A metric that the run lacks shows none."""
    _, flat = ends(curves, "reward/flat_groups")
    if flat >= 0.9:
        yield Trouble(
            "Groups are flat",
            f"In the last steps, {flat:.0%} of the groups have equal rewards, which give no gradient.",
            "Raise `rollout.samples_per_prompt` or `algorithm.dynamic_sampling_rounds`. If every response is right, "
            "`data.train` is too easy; if none is, read some below and check `reward.verifiers`.",
        )
    _, truncated = ends(curves, "response/truncated")
    if truncated > 0.5:
        yield Trouble(
            "Most responses are truncated",
            f"In the last steps, {truncated:.0%} of them hit the length limit.",
            "Raise `rollout.max_new_tokens`, or reward shorter ones with `reward.truncated_reward=soft`.",
        )
    first, last = ends(curves, "actor/entropy")
    # Learning an easy task lowers it too, but not so far.
    if last < min(first / 4, 0.15):
        yield Trouble(
            "Entropy is collapsing",
            f"It fell from {first:.3g} to {last:.3g}, so the model hardly explores.",
            "Unless the task is solved, set `algorithm.clip_high=0.28`, raise `algorithm.entropy_coef` or "
            "`algorithm.kl_coef`, or lower `actor.optimizer.lr`.",
        )
    first, last = ends(curves, "token_mult_prob_error")
    if last > 1.05 or (last > 1.02 and last - 1 > 2 * (first - 1)):
        yield Trouble(
            "The sampler and the trainer are drifting apart",
            f"`token_mult_prob_error` went from {first:.4g} to {last:.4g}; 1 is agreement.",
            "Set `algorithm.importance.correction=truncate`, lower `rollout.max_staleness` and "
            "`rollout.sync.interval`, or for a model with experts set `rollout.replay_routes=true`.",
        )
    for kind, remedy in (
        ("timeouts", "Raise `reward.timeout`."),
        ("errors", "Mend the function in `reward.verifiers`."),
    ):
        _, count = ends(curves, f"reward/{kind}")
        if count >= 1:
            evidence = f"In the last steps, {count:.3g} samples a step scored 0 or got no grade; train.log names them."
            yield Trouble(f"Verifiers have {kind}", evidence, remedy)
