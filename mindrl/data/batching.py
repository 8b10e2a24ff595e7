"""Samples to micro-batches: by token budget, balanced over data parallel ranks."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mindrl.data.packing import common_length
from mindrl.data.sample import Sample

# Responses are ordered by this many first tokens, which is enough to bring equal ones together.
_SORTED_TOKENS = 256
_MOST_REPEATED = 1.05


@dataclass
class _Bundle:
    """Samples that go into one micro-batch. A prefix that neighbours share is counted once."""

    indices: list[int] = field(default_factory=list)
    tokens: int = 0
    attended_pairs: int = 0
    # Its place in the order of the prompts.
    order: int = 0


class _Fit(NamedTuple):
    batches: list[list[int]]
    # In them all.
    tokens: int


def _as_key(ids: np.ndarray) -> bytes:
    return ids.astype(np.int32, copy=False).tobytes()


def _bundles(samples: Sequence[Sample], budget: int, shares: bool) -> list[_Bundle]:
    """Each prompt with as many of its responses as fit, in an order that brings common prefixes together."""
    by_prompt = defaultdict(list)
    for index, sample in enumerate(samples):
        by_prompt[id(sample.prompt_ids) if shares else index].append(index)
    bundles: list[_Bundle] = []
    for indices in sorted(by_prompt.values(), key=lambda own: _as_key(samples[own[0]].prompt_ids)):
        prompt, previous = len(samples[indices[0]].prompt_ids), None
        for index in sorted(indices, key=lambda one: _as_key(samples[one].response_ids[:_SORTED_TOKENS])):
            response = samples[index].response_ids
            shared = 0 if previous is None else common_length(previous, response)
            if previous is None or bundles[-1].tokens + len(response) - shared > budget:
                bundles.append(_Bundle([], prompt, prompt * prompt // 2, len(bundles)))
                shared = 0
            bundles[-1].indices.append(index)
            bundles[-1].tokens += len(response) - shared
            bundles[-1].attended_pairs += (len(response) - shared) * (prompt + (len(response) + shared) // 2)
            previous = response
    return bundles


def _first_fit(samples: Sequence[Sample], bundles: list[_Bundle], budget: int, shares: bool) -> _Fit:
    ordered = sorted(bundles, key=lambda bundle: bundle.order)
    prompts = [samples[bundle.indices[0]].prompt_ids for bundle in ordered]
    with_previous = [0, *(common_length(*pair) * shares for pair in pairwise(prompts))]
    batches: list[list[int]] = []
    # By batch: the tokens left, and how many of the present prompt's it has already.
    room, held = np.zeros((2, len(ordered)), np.int64)
    for bundle, prompt, shared in zip(ordered, prompts, with_previous, strict=False):
        np.minimum(held, shared, out=held)
        fitting = np.flatnonzero((bundle.tokens - held <= room)[: len(batches)])
        chosen = fitting[held[fitting].argmax()] if len(fitting) else len(batches)
        if chosen == len(batches):
            batches.append([])
            room[chosen] = budget
        batches[chosen] += bundle.indices
        room[chosen], held[chosen] = room[chosen] - bundle.tokens + held[chosen], len(prompt)
    return _Fit(batches, int((budget - room[: len(batches)]).sum()))


def _even_fit(samples: Sequence[Sample], bundles: list[_Bundle], budget: int, shares: bool) -> _Fit:
    """As few micro-batches, but of like sizes where that is easy: the largest decides the memory."""
    fit = _first_fit(samples, bundles, budget, shares)
    if (count := len(fit.batches)) > 1 and (even := fit.tokens // count + max(b.tokens for b in bundles) // 2) < budget:
        evened = _first_fit(samples, bundles, even, shares)
        return evened if len(evened.batches) == count and evened.tokens <= fit.tokens else fit
    return fit


def _by_rank(samples: Sequence[Sample], ranks: int, budget: int, hidden_size: int, shares: bool) -> list[_Fit]:
    def cost(bundle: _Bundle) -> float:
        # A layer spends about 24 h^2 operations on a token, and 4 h on each pair that attends.
        return bundle.tokens + bundle.attended_pairs / (6 * hidden_size)

    loads = [(0.0, rank) for rank in range(ranks)]
    assigned: list[list[_Bundle]] = [[] for _ in range(ranks)]
    for bundle in sorted(_bundles(samples, budget, shares), key=cost, reverse=True):
        load, rank = loads[0]
        assigned[rank].append(bundle)
        heapq.heapreplace(loads, (load + cost(bundle), rank))
    return [_even_fit(samples, bundles, budget, shares) for bundles in assigned]


def plan_micro_batches(
    samples: Sequence[Sample],
    ranks: int,
    budget: int,
    hidden_size: int,
    multiple: int = 1,
    shares: bool = True,
    smaller_budgets: Sequence[int] = (),
) -> list[list[list[int]]]:
    """Sample indices by rank and micro-batch. Empty ones give all ranks one count, which `multiple` divides.

    Unless `shares`, the model computes every sample whole. The first of `smaller_budgets` that repeats few prefixes is
    taken instead of `budget`, to save memory.
    """
    fits = _by_rank(samples, ranks, budget, hidden_size, shares)
    most = _MOST_REPEATED * sum(fit.tokens for fit in fits)
    smaller = (_by_rank(samples, ranks, one, hidden_size, shares) for one in smaller_budgets)
    fits = next((other for other in smaller if sum(fit.tokens for fit in other) <= most), fits)
    count = -(-max(len(fit.batches) for fit in fits) // multiple) * multiple
    return [fit.batches + [[] for _ in range(count - len(fit.batches))] for fit in fits]
