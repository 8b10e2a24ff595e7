"""Typed calls from the driver to the ranks.

A call names a method of an interface, as in `actor.engine.call(TrainingEngine.write_status, waits)`, so mypy checks its
arguments and its result. Each rank runs its own implementation of that method.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from typing_extensions import TypeVarTuple, Unpack

from mindrl.protocol.worker import WorkerInterface

Interface = TypeVar("Interface")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Pending(Protocol[Result]):
    """A call that has been sent, and may still be running."""

    def result(self) -> list[Result]:
        """Wait for the ranks that were called, and return their results in the order of the ranks."""


class WorkerGroup(Protocol):
    """The processes of roles that share a pool and a layout. But for an engine's pool, they are one torch world."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    def submit(self, engine: str | None, method: str, arguments: Sequence[tuple[Any, ...] | None]) -> Pending[Any]:
        """The transport under `Remote`: send each rank its arguments for a method of an engine, or of the worker.

        A rank whose arguments are None is not called.
        """

    def wait_any(self, calls: Sequence[Pending[Any]], timeout: float) -> list[int]:
        """Wait up to `timeout` seconds for one of this group's calls to end or fail. Returns all such indices."""


@dataclass(frozen=True)
class Remote(Generic[Interface]):
    """An object of which every rank of a group has one.

    Calls run in the order of their sending. On Ray they return at once; a single rank in this process runs them first.
    """

    workers: WorkerGroup
    # The name of one of the worker's engines, or None for the worker itself.
    engine: str | None

    def call(
        self, method: Callable[[Interface, Unpack[Arguments]], Result], *arguments: Unpack[Arguments]
    ) -> Pending[Result]:
        """Call `method` on every rank, with the same arguments."""
        return self.call_each(method, [arguments] * self.workers.size)

    def call_each(
        self, method: Callable[[Interface, Unpack[Arguments]], Result], arguments: Sequence[tuple[Unpack[Arguments]]]
    ) -> Pending[Result]:
        """Call `method` on every rank, with `arguments[rank]`."""
        return self.workers.submit(self.engine, method.__name__, arguments)

    def call_some(
        self,
        method: Callable[[Interface, Unpack[Arguments]], Result],
        arguments: Mapping[int, tuple[Unpack[Arguments]]],
    ) -> Pending[Result]:
        """Call `method` on the ranks that are keys of `arguments`, and on no others."""
        return self.workers.submit(self.engine, method.__name__, list(map(arguments.get, range(self.workers.size))))


def on_workers(workers: WorkerGroup) -> Remote[WorkerInterface]:
    """For calls that concern a group's processes, and none of their engines."""
    return Remote(workers, None)


def wait_for_all(calls: Sequence[Pending[Any]]) -> None:
    """Wait for calls whose results are not needed. The first of them that fails raises its error."""
    for call in calls:
        call.result()
