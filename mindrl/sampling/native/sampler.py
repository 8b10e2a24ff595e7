"""One rank of the native sampler. Calls post messages and fetch results; a thread runs the replica's loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import torch

from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import NATIVE_SAMPLER, BorrowingSampler
from mindrl.protocol.specs import NativeSamplerSpec
from mindrl.sampling.native.peers import Peers
from mindrl.sampling.native.replica import Replica

# `sample` answers after this long even with nothing to give, since the driver has other replicas to hear from.
_PATIENCE_SECONDS = 0.05


class SampledModel(Protocol):
    """What the sampler borrows from the engine that holds the weights."""

    network: Any

    def for_sampling(self) -> AbstractContextManager[None]:
        """Keep `network`'s weights on the device, and ready for sampling, during the block."""


class NativeSampler(BorrowingSampler):
    """Generates with a training engine's own model, which it borrows from the first request until `sleep`."""

    def __init__(self, model: SampledModel, spec: NativeSamplerSpec) -> None:
        self.model, self.device = model, model.network.device
        self.peers = Peers(share_experts=model.network.layout.ep > 1)
        self.replica = Replica(model.network, spec, self.peers)
        self.weights: ExitStack | None = None
        # It guards everything below. The replica belongs to the loop for as long as that runs.
        self.changed = threading.Condition()
        self.inbox: deque[Callable[[], None]] = deque()
        self.outbox: list[Response] = []
        self.is_looping = False
        self.is_closing = False
        self.steps = 0
        self.error: BaseException | None = None
        # One for the whole run: each new one would take a further arena of the host's allocator.
        self.thread = threading.Thread(target=self.device.in_new_thread(self._run), name=NATIVE_SAMPLER, daemon=True)
        self.thread.start()

    def _post(self, message: Callable[[], None]) -> None:
        """Queue a function for the loop, and wake that. Every rank is posted the same messages, in the same order."""
        with self.changed:
            self.inbox.append(message)
            if not self.is_looping and not self.error:
                self.device.hand_over()
                self.is_looping = True
                self.changed.notify_all()

    def _wait_for_work(self) -> bool:
        """Wait until the loop should run. Returns False once the sampler is closed."""
        with self.changed:
            self.changed.wait_for(lambda: self.is_looping or self.is_closing)
            return self.is_looping

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._wait_for_work():
                    self._iterate()
        except BaseException as error:
            with self.changed:
                self.error = error
                self.is_looping = False
                self.changed.notify_all()

    def _iterate(self) -> None:
        """Take the messages that all peers have by now, and make a step. The loop rests once none of them has work."""
        posted, all_are_idle = self.peers.least(len(self.inbox), int(not self.replica.is_busy))
        for _ in range(posted):
            message = self.inbox.popleft()
            message()
        has_work = bool(posted or not all_are_idle)
        if has_work:
            self.replica.step()
        finished, self.replica.finished = self.replica.finished, []
        with self.changed:
            if self.replica.runner.drawer.draws_here:
                self.outbox += finished
            self.steps += 1
            self.is_looping = (has_work or bool(self.inbox)) and not self.is_closing
            if not self.is_looping:
                self.device.hand_over()
            self.changed.notify_all()

    def _take(self, is_ready: Callable[[], object]) -> list[Response]:
        """Wait until `is_ready()` or until the loop rests, and empty the outbox. The loop's error is raised here."""
        with self.changed:
            self.changed.wait_for(lambda: is_ready() or not self.is_looping)
            if self.error:
                raise self.error
            responses, self.outbox = self.outbox, []
            return responses

    def start_sampling(self, requests: list[Request]) -> None:
        if self.weights is None:
            self.weights = ExitStack()
            self.weights.enter_context(self.model.for_sampling())
        self._post(partial(self.replica.submit, requests))

    def sample(self) -> list[Response]:
        """It returns only after a step, so that a loop that hangs shows as a call that hangs."""
        steps, deadline = self.steps, time.monotonic() + _PATIENCE_SECONDS
        return self._take(lambda: self.outbox or (self.steps > steps and time.monotonic() > deadline))

    def pause(self) -> list[Response]:
        self._post(self.replica.pause)
        return self._take(lambda: False)

    def stop_sampling(self) -> None:
        """Wait for the loop, which may still have passes queued for sequences that have ended."""
        leftovers = self._take(lambda: False)
        assert not leftovers

    def sleep(self, longest_sample: int = 0) -> None:
        self.stop_sampling()
        self.replica.sleep(longest_sample)
        if self.weights:
            self.weights.close()
            self.weights = None

    def close(self) -> None:
        """End the loop's thread, and drop the graphs."""
        with self.changed:
            self.is_closing = True
            self.changed.notify_all()
        self.thread.join()
        self.replica.runner.forget_graphs()  # NCCL's groups cannot be destroyed while a graph holds their collectives
