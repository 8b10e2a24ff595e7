"""Samples as a run records them for people to read."""

from collections.abc import Callable, Sequence
from typing import Any

from mindrl.data.sample import Sample
from mindrl.reporting.metrics import best_and_worst, shortened

_KEPT_CHARACTERS = 4000


def step_record(samples: Sequence[Sample], hide: Callable[[str], str]) -> dict[str, Any]:
    return {
        kind: {
            "reward": sample.reward,
            "prompt": shortened(hide(sample.prompt.text if sample.prompt else ""), _KEPT_CHARACTERS),
            "response": shortened(hide(sample.text or ""), _KEPT_CHARACTERS),
        }
        for kind, sample in best_and_worst(samples).items()
    }
