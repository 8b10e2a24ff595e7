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
    # The verifier ran out of time or memory on this response, and does not on an empty one.
    caused_by_response: bool = False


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
        # Whether the last call ran out of time while it was waiting for something, or for a core.
        self.was_waiting = False

    def wait_until_loaded(self) -> list[bool]:
        if self.needs_answer is None:
            verdict = self._receive(_LOADING_SECONDS)
            if verdict.kind != "ready":
                raise InputError(f"reward.verifiers: {verdict.content}")
            self.needs_answer = verdict.content
        return self.needs_answer

    def _cpu_seconds(self) -> float:
        try:
            times = psutil.Process(self.process.pid).cpu_times()
        except psutil.Error:
            return 0.0
        return times.user + times.system

    def _receive(self, timeout: float) -> Verdict:
        before = self._cpu_seconds()
        try:
            if not self.connection.poll(timeout):
                self.was_waiting = self._cpu_seconds() - before < timeout / 2
                self.end()
                return Verdict("timeout", f"no result in {timeout:g} s (reward.timeout)")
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
            return self.was_waiting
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

    def _run(self, index: int, sample: Mapping[str, Any]) -> Verdict:
        """Make one call. It is retried if the process may be at fault, and an overrun is tried on an empty response."""
        slot = self.idle.get()
        try:
            verdict = self._call(slot, index, sample)
            if self.processes[slot].may_be_at_fault(verdict):
                verdict = self._call(slot, index, sample)
            if verdict.kind in _OVER_A_LIMIT:
                control = self._call(slot, index, {**sample, "response": ""})
                verdict = verdict._replace(caused_by_response=control.kind not in _OVER_A_LIMIT)
            return verdict
        finally:
            self.idle.put(slot)

    def close(self) -> None:
        """Cancel the queued calls, and kill the processes with their children."""
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.end()
