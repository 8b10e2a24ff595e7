"""Samples to micro-batches: by token budget, balanced over data parallel ranks."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mindrl.data.sample import Sample


@dataclass
class _Bundle:
    """Samples that go into one micro-batch."""

    indices: list[int] = field(default_factory=list)
    tokens: int = 0
    attended_pairs: int = 0


def _bundles(samples: Sequence[Sample], budget: int) -> list[_Bundle]:
    """Each prompt with as many of its responses as fit."""
    by_prompt = defaultdict(list)
    for index, sample in enumerate(samples):
        by_prompt[id(sample.prompt_ids)].append(index)
    bundles: list[_Bundle] = []
    for indices in by_prompt.values():
        prompt = len(samples[indices[0]].prompt_ids)
        for index in indices:
            response = len(samples[index].response_ids)
            if index == indices[0] or bundles[-1].tokens + response > budget:
                bundles.append(_Bundle([], prompt, prompt * prompt // 2))
            bundles[-1].indices.append(index)
            bundles[-1].tokens += response
            bundles[-1].attended_pairs += response * (prompt + response // 2)
    return bundles


def _first_fit(bundles: list[_Bundle], budget: int) -> list[list[int]]:
    batches: list[_Bundle] = []
    open_batches: list[_Bundle] = []
    smallest = min((bundle.tokens for bundle in bundles), default=0)
    for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
        batch = next((batch for batch in open_batches if batch.tokens + bundle.tokens <= budget), None)
        if batch is None:
            batches.append(batch := _Bundle())
            open_batches.append(batch)
        batch.indices += bundle.indices
        batch.tokens += bundle.tokens
        if batch.tokens + smallest > budget:
            open_batches.remove(batch)
    return [batch.indices for batch in batches]


def plan_micro_batches(
    samples: Sequence[Sample], ranks: int, budget: int, hidden_size: int, multiple: int = 1
) -> list[list[list[int]]]:
    """Sample indices by rank and micro-batch. Empty ones give all ranks one count, which `multiple` divides."""

    def cost(bundle: _Bundle) -> float:
        # A layer spends about 24 h^2 operations on a token, and 4 h on each pair that attends.
        return bundle.tokens + bundle.attended_pairs / (6 * hidden_size)

    loads = [(0.0, rank) for rank in range(ranks)]
    assigned: list[list[_Bundle]] = [[] for _ in range(ranks)]
    for bundle in sorted(_bundles(samples, budget), key=cost, reverse=True):
        load, rank = loads[0]
        assigned[rank].append(bundle)
        heapq.heapreplace(loads, (load + cost(bundle), rank))
    plans = [_first_fit(bundles, budget) for bundles in assigned]
    count = -(-max(map(len, plans)) // multiple) * multiple
    return [plan + [[] for _ in range(count - len(plan))] for plan in plans]
