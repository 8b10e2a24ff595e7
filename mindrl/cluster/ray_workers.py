"""Workers as Ray actors, and the watch kept on them while a call is out."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray

from checkpoint_convert import CheckpointError
from mindrl.cluster.logs import WorkerLogs
from mindrl.cluster.worker import Worker
from mindrl.errors import InputError, RunError, WorkerError
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.reporting.spool import redirect_own_output, spool
from mindrl.roles import Role

# After one rank fails, its peers fail on their next collective. This long is allowed for the first cause to arrive.
_GRACE_SECONDS = 3.0


class _Failure(Exception):
    """(time, summary, traceback, whether the input was at fault, the engine whose server was)"""


class _Status(NamedTuple):
    progress: int
    location: str
    waits_for_peers: bool


@ray.remote(num_cpus=0, concurrency_groups={"watch": 1})
class RayWorker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        self.worker, self.thread = Worker(), 0
        self.for_life = ExitStack()

    def start_log(self) -> tuple[Path, str, int]:
        """Send the process's output to a spool. Returns that, the host's name and the process's id."""
        folder = self.for_life.enter_context(spool())
        redirect_own_output()
        return folder, socket.gethostname(), os.getpid()

    def call(self, engine: str | None, method: str, *arguments: Any) -> Any:
        self.thread = threading.get_ident()
        try:
            return self.worker.call(engine, method, *arguments)
        except Exception as error:
            bad_input = isinstance(error, InputError | CheckpointError)
            summary = (
                str(error)
                if bad_input or isinstance(error, RunError)
                else f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            )
            when, details = time.time(), traceback.format_exc()
            print(f"{method} failed:\n{details}", file=sys.stderr, flush=True)
            server = error.server if isinstance(error, WorkerError) else None
            raise _Failure(when, summary, details, bad_input, server) from None

    @ray.method(concurrency_group="watch")
    def status(self) -> _Status:
        # While the native sampler's loop runs, calls only wait for it.
        sampler = self.worker.engines.get(NATIVE_SAMPLER)
        frame = sys._current_frames().get(sampler.thread.ident if sampler and sampler.is_looping else self.thread)
        top = traceback.extract_stack(frame, 1)[0] if frame else traceback.FrameSummary("", 0, "")
        waits = (
            f"torch{os.sep}distributed" in top.filename or ".wait()" in (top.line or "") or "run_backward" in top.name
        )
        # Importing is progress too: it is most of a worker's first minute.
        progress = self.worker.progress + len(sys.modules)
        return _Status(progress, f"{top.name} ({os.path.basename(top.filename)}:{top.lineno})", waits)

    @ray.method(concurrency_group="watch")
    def log_stacks(self) -> None:
        print("the workers have hung; this one's threads are here:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(2)


@dataclass
class RayGroup:
    roles: list[Role]
    actors: list[Any]
    # The Ray node of each rank.
    nodes: list[str]
    # All of the run's groups: one may be waiting for another's results.
    peers: list["RayGroup"]
    hang_timeout: float
    logs: WorkerLogs

    @property
    def size(self) -> int:
        return len(self.actors)

    def submit(self, engine: str | None, method: str, arguments: Sequence[tuple[Any, ...]]) -> "RayCall":
        stored: dict[int, Any] = {}

        def once(argument: Any) -> Any:
            # The ranks of a replica get the same list, which is then serialised once.
            if isinstance(argument, list) and id(argument) not in stored:
                stored[id(argument)] = ray.put(argument)
            return stored.get(id(argument), argument)

        references = [
            actor.call.remote(engine, method, *map(once, own))
            for actor, own in zip(self.actors, arguments, strict=True)
        ]
        return RayCall(self, f"{engine or ' and '.join(self.roles)} rank {{}}", method, references)

    def statuses(self, patience: float) -> list[_Status | None]:
        asked = [actor.status.remote() for actor in self.actors]
        answered = set(ray.wait(asked, num_returns=len(asked), timeout=patience)[0])
        found = (_outcome(reference) if reference in answered else None for reference in asked)
        return [status if isinstance(status, _Status) else None for status in found]


def _outcome(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return error


@dataclass
class RayCall:
    group: RayGroup
    # Names a rank.
    label: str
    method: str
    references: list[Any]

    def result(self) -> list[Any]:
        poll = min(self.group.hang_timeout / 4, 2.0)
        results: dict[Any, Any] = {}
        progress: dict[tuple[int, int], int] = {}
        deadline = time.monotonic() + self.group.hang_timeout
        while waiting := [reference for reference in self.references if reference not in results]:
            ready, late = ray.wait(waiting, num_returns=len(waiting), timeout=poll)
            results.update({reference: _outcome(reference) for reference in ready})
            if any(isinstance(results[reference], ray.exceptions.RayError) for reference in ready):
                raise self._first_cause()
            if late:
                before = dict(progress)
                for index, group in enumerate(self.group.peers):
                    progress.update({(index, rank): s.progress for rank, s in enumerate(group.statuses(poll)) if s})
                if progress != before:
                    deadline = time.monotonic() + self.group.hang_timeout
                elif time.monotonic() > deadline:
                    raise self._hang([self.references.index(reference) for reference in late])
        return [results[reference] for reference in self.references]

    def _first_cause(self) -> Exception:
        ready, _ = ray.wait(self.references, num_returns=len(self.references), timeout=_GRACE_SECONDS)
        outcomes = {self.references.index(reference): _outcome(reference) for reference in ready}
        failures = []
        for rank, outcome in sorted(outcomes.items()):
            if isinstance(cause := getattr(outcome, "cause", None), _Failure):
                when, summary, details, bad_input, server = cause.args
                is_consequence = "Connection" in summary or "CCL" in summary
                failures.append((is_consequence, when, rank, summary, details, bad_input, server))
            elif isinstance(outcome, ray.exceptions.RayError):
                return self._error(rank, f"died during {self.method}: {_reason_of_death(outcome)}", str(outcome))
        _, _, rank, summary, details, bad_input, server = min(failures)
        if bad_input:
            return InputError(f"{self.label.format(rank)}: {summary}")
        return self._error(rank, f"failed during {self.method}: {summary}", details, server)

    def _error(self, rank: int, what: str, details: str = "", server: str | None = None) -> WorkerError:
        error = WorkerError(f"{self.label.format(rank)} {what}")
        error.details, error.log = details, self.group.logs.for_failure(self.group.roles, rank, server)
        return error

    def _hang(self, late: list[int]) -> WorkerError:
        stacks = [actor.log_stacks.remote() for group in self.group.peers for actor in group.actors]
        ray.wait(stacks, num_returns=len(stacks), timeout=_GRACE_SECONDS)
        statuses = self.group.statuses(_GRACE_SECONDS)
        rank = min(late, key=lambda rank: 0 if (status := statuses[rank]) is None else 1 + status.waits_for_peers)
        where = f"is in {status.location}" if (status := statuses[rank]) else "does not answer"
        return self._error(
            rank,
            f"hung during {self.method}: it {where}, and no rank has made progress "
            f"for {self.group.hang_timeout:g} s (cluster.hang_timeout)",
        )


def _reason_of_death(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node was lost"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process was killed or crashed; running out of memory is a common cause"
    return text.strip().splitlines()[-1]
