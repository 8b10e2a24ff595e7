"""Verifiers in processes of their own, so that a time limit can stop any of them, from any thread."""

import os
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mindrl.config.schema import Reward
from mindrl.errors import InputError
from mindrl.host import usable_cores
from mindrl.user_code import NamedFunction

_LOADING_SECONDS = 600
_OVER_A_LIMIT = ("timeout", "memory")
_SERVE = "import sys; sys.path.append(sys.argv[2]); from mindrl.rewards.process import main; main()"


class Verdict(NamedTuple):
    """The outcome of one call of a verifier: a grade, or the reason why there is none."""

    # `scored` has a Grade. `error`, `crash`, `memory`, `timeout` and `invalid` have a description.
    kind: str
    content: Any
    # The verifier ran out of time or memory on this response, and does not on the controls.
    caused_by_response: bool = False
    # It ran out of time while it was waiting for something, or for a core.
    was_waiting: bool = False
    # It was waiting, and no control had earned a reward: its service may have been dead from the start.
    is_in_doubt: bool = False


class _Process:
    """One subprocess that has loaded all of the verifiers, and runs one call at a time."""

    def __init__(self, functions: Sequence[tuple[NamedFunction, Mapping[str, Any]]], settings: Reward) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), str(Path(__file__).parents[2])],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ},
                # Out of reach of Ctrl-C, which must let the step finish; and its children can be ended with it.
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.connection.send((sys.path, functions, settings.timeout, settings.memory_mb))
        self.needs_answer: list[bool] | None = None
        self.calls = 0

    def wait_until_loaded(self) -> list[bool]:
        if self.needs_answer is None:
            verdict = self._receive(_LOADING_SECONDS)
            if verdict.kind != "ready":
                raise InputError(f"reward.verifiers: {verdict.content}")
            self.needs_answer = verdict.content
        return self.needs_answer

    def _cpu_seconds(self) -> float:
        """With those of its children, in which a verifier may run a response's code."""
        seconds = 0.0
        with suppress(psutil.Error):
            own = psutil.Process(self.process.pid)
            for process in (own, *own.children(recursive=True)):
                times = process.cpu_times()
                seconds += times.user + times.system
        return seconds

    def _receive(self, timeout: float) -> Verdict:
        try:
            # Only a slow call is measured, over the second half of its time.
            if not self.connection.poll(timeout / 2):
                before = self._cpu_seconds()
                if not self.connection.poll(timeout / 2):
                    was_waiting = self._cpu_seconds() - before < timeout / 4
                    self.end()
                    return Verdict("timeout", f"no result in {timeout:g} s (reward.timeout)", was_waiting=was_waiting)
            kind, content, is_worn = self.connection.recv()
        except (EOFError, OSError):
            self.end()
            return Verdict("crash", f"its process ended with code {self.process.returncode}")
        if is_worn:
            self.end()
        return Verdict(kind, content)

    def run(self, index: int, sample: Mapping[str, Any], timeout: float) -> Verdict:
        self.wait_until_loaded()
        self.calls += 1
        with suppress(OSError):  # then there is no reply either
            self.connection.send((index, sample))
        return self._receive(timeout)

    def may_be_at_fault(self, verdict: Verdict) -> bool:
        """Whether the same call could succeed in a new process: after a leak, or when a service was slow once."""
        if verdict.kind == "timeout":
            return verdict.was_waiting
        return verdict.kind in ("memory", "crash") and self.calls > 1

    def end(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class VerifierPool:
    """`reward.workers` processes that run the verifiers. One that dies, leaks or overruns is replaced.

    `functions` are in the order of `reward.verifiers`, and a verifier is known by its index there.
    """

    def __init__(self, functions: Sequence[NamedFunction], settings: Reward) -> None:
        self.settings = settings
        self.functions = [
            (function, entry.options) for function, entry in zip(functions, settings.verifiers, strict=True)
        ]
        count = min(max(usable_cores() // 2, 1), 32) if settings.workers == "auto" else settings.workers
        self.processes = [_Process(self.functions, settings) for _ in range(count)]
        self.idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(count):
            self.idle.put(slot)
        self.threads = ThreadPoolExecutor(count, "verifier")
        self.closed = False
        # By verifier: the highest score that it has given, and the sample that got it.
        self.best: dict[int, tuple[float, Mapping[str, Any]]] = {}

    def needs_answer(self) -> list[bool]:
        """Whether each verifier requires the row's key. Waits for them to load; raises InputError if one cannot."""
        return self.processes[0].wait_until_loaded()

    def submit(self, index: int, sample: Mapping[str, Any]) -> Future[Verdict]:
        """Queue a call of verifier `index`. `sample` holds its arguments by name."""
        return self.threads.submit(self._run, index, sample)

    def _call(self, slot: int, index: int, sample: Mapping[str, Any]) -> Verdict:
        if self.processes[slot].process.poll() is not None and not self.closed:
            self.processes[slot] = _Process(self.functions, self.settings)
        return self.processes[slot].run(index, sample, self.settings.timeout)

    def _controls(self, index: int, sample: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Calls that stay within the limits unless the row or the verifier is at fault.

        An empty response may never reach a judge's service. The best one so far did.
        """
        controls: list[Mapping[str, Any]] = [{**sample, "response": ""}]
        if index in self.best:
            controls.append(self.best[index][1])
        return controls

    def _run(self, index: int, sample: Mapping[str, Any]) -> Verdict:
        """Make one call. It is retried if the process may be at fault, and an overrun is tried on the controls."""
        slot = self.idle.get()
        try:
            verdict = self._call(slot, index, sample)
            if self.processes[slot].may_be_at_fault(verdict):
                verdict = self._call(slot, index, sample)
            if verdict.kind in _OVER_A_LIMIT:
                controls = [self._call(slot, index, control) for control in self._controls(index, sample)]
                has_rewarded = any(one.kind == "scored" and one.content.score > 0 for one in controls)
                verdict = verdict._replace(
                    caused_by_response=all(one.kind not in _OVER_A_LIMIT for one in controls),
                    is_in_doubt=verdict.was_waiting and not has_rewarded,
                )
            elif verdict.kind == "scored" and (index not in self.best or verdict.content.score > self.best[index][0]):
                self.best[index] = verdict.content.score, sample
            return verdict
        finally:
            self.idle.put(slot)

    def close(self) -> None:
        """Cancel the queued calls, and kill the processes with their children."""
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.end()
