"""Expert routes go from the sampler's nodes to the actor's through Ray's object stores. The driver has only handles.

They are the results of the driver's calls, and not objects that a worker has put: those would die with that worker.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from mindrl.data.sample import Sample
from mindrl.errors import WorkerError
from mindrl.protocol.requests import Response


def _fetch(references: list[Any]) -> list[np.ndarray]:
    try:
        return ray.get(references)
    except ray.exceptions.RayError as error:
        raise WorkerError("some samples' expert routes were lost with their sampler's node") from error


@dataclass(frozen=True)
class StoredRoutes:
    """The `Routes` of one response, in the object store of the node that drew it."""

    reference: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_fetch([self.reference])[0], dtype)

    def __getitem__(self, tokens: slice, /) -> np.ndarray:
        return np.asarray(self)[tokens]


def routes_apart(responses: list[Response]) -> Iterator[Any]:
    """On a sampler's rank: yield the responses without their routes, and then each one's routes."""
    with_routes = [index for index, response in enumerate(responses) if response.routes is not None]
    yield [replace(response, routes=None) for response in responses], with_routes
    for index in with_routes:
        yield responses[index].routes


def responses_from(generator: Any) -> list[Response]:
    """On the driver: put together what `routes_apart` has yielded, once its call has ended. No routes are fetched."""
    ray.get(generator.completed())  # it raises if the rank died before the last of them
    first, *references = generator
    responses, with_routes = ray.get(first)
    for index, reference in zip(with_routes, references, strict=True):
        responses[index] = replace(responses[index], routes=StoredRoutes(reference))
    return responses


def fetch_routes(micro_batches: Sequence[Sequence[Sample]]) -> None:
    """On a trainer's rank: replace its samples' handles by the arrays, which come from all nodes at the same time."""
    samples = [sample for batch in micro_batches for sample in batch]
    stored = [(sample, sample.routes.reference) for sample in samples if isinstance(sample.routes, StoredRoutes)]
    for (sample, _), routes in zip(stored, _fetch([reference for _, reference in stored]), strict=True):
        sample.routes = routes
