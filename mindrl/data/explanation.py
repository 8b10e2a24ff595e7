"""Why a sample got its reward, as the fields that saved samples, rollouts and evaluations share."""

import json
from collections.abc import Callable
from typing import Any

from mindrl.data.sample import Sample


def explanation(sample: Sample, hide: Callable[[Any], Any]) -> dict[str, Any]:
    """Ready for JSON, without the fields that the sample lacks. `hide` takes secrets out of texts."""
    prompt = sample.prompt
    scores = {key.removesuffix("/score"): value for key, value in sample.details.items() if key.endswith("/score")}
    fields = {
        "reward": sample.reward,
        "origin": prompt and prompt.origin,
        "data_source": prompt and _plain(prompt.row.get("data_source")),
        "answer": prompt and _plain(prompt.answer),
        "extracted": sample.extracted,
        "correct": sample.correct,
        "scores": scores or None,
        "advantage": sample.advantage,
        "failure": sample.failure,
        "finish": sample.finish,
        "prompt": prompt and prompt.text,
        "response": sample.text,
    }
    return {name: hide(value) for name, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    """Parquet has dates, decimals, bytes and NaN, which JSON lacks. They become text."""
    try:
        return json.loads(json.dumps(value, default=str), parse_constant=str)
    except TypeError:  # a mapping with such keys
        return str(value)
