"""A rank's sampling loop, for every engine. Calls post messages and fetch results; a thread steps the replica."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch

from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import Sampler
from mindrl.sampling.host_group import HostGroup
from patches import Device

# `sample` answers after this long even with nothing to give, since the driver's next call waits behind it.
_PATIENCE_SECONDS = 0.05


class SteppedReplica(Protocol):
    """A rank's part of a replica. Responses gather in `finished` as `step` is called."""

    finished: list[Response]

    @property
    def is_busy(self) -> bool:
        """Whether it has a request to work on."""

    def submit(self, requests: list[Request]) -> None:
        """Queue requests."""

    def step(self) -> None:
        """Make a pass or a few. An idle replica is stepped too, for as long as one of its peers is busy."""

    def pause(self) -> None:
        """End every response as far as it has got."""

    def pause_group(self, group: int) -> None:
        """The same for one group, now or in one of the next steps. The replica may have none of its samples."""


class LoopingSampler(Sampler):
    """A `Sampler` that runs by itself for as long as it has requests, whether or not anybody calls."""

    device: Device

    def start_loop(self, replica: SteppedReplica, peers: HostGroup, answers: bool, name: str) -> None:
        """`peers` step together with this rank. `answers` is true on the rank of a replica that returns responses."""
        self._stepped, self._peers, self._answers = replica, peers, answers
        # It guards everything below. The replica belongs to the loop for as long as that runs.
        self.changed = threading.Condition()
        self.inbox: deque[Callable[[], None]] = deque()
        self.outbox: list[Response] = []
        self.is_looping = False
        self.is_closing = False
        self.steps = 0
        self.error: BaseException | None = None
        # torch keeps changes to its compiler's settings in context variables, which a new thread would not see.
        run = partial(contextvars.copy_context().run, self.device.in_new_thread(self._run))
        # One for the whole run: each new one would take a further arena of the host's allocator.
        self.thread = threading.Thread(target=run, name=name, daemon=True)
        self.thread.start()

    def end_loop(self) -> None:
        """End the loop's thread, after the step that it is making."""
        with self.changed:
            self.is_closing = True
            self.changed.notify_all()
        self.thread.join()

    def _post(self, message: Callable[[], None]) -> None:
        """Queue a function for the loop, and wake that. All peers are posted as many messages, in the same order."""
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
        replica = self._stepped
        posted, all_are_idle = self._peers.least(len(self.inbox), int(not replica.is_busy))
        for _ in range(posted):
            message = self.inbox.popleft()
            message()
        has_work = bool(posted or not all_are_idle)
        if has_work:
            replica.step()
        finished, replica.finished = replica.finished, []
        with self.changed:
            if self._answers:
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
        self._post(partial(self._stepped.submit, requests))

    def sample(self) -> list[Response]:
        """It returns only after a step, so that a loop that hangs shows as a call that hangs."""
        steps, deadline = self.steps, time.monotonic() + _PATIENCE_SECONDS
        return self._take(lambda: self.outbox or (self.steps > steps and time.monotonic() > deadline))

    def pause(self) -> list[Response]:
        self._post(self._stepped.pause)
        return self._take(lambda: False)

    def pause_group(self, group: int) -> None:
        self._post(partial(self._stepped.pause_group, group))

    def stop_sampling(self) -> None:
        """Wait for the loop, which may still have passes queued for sequences that have ended."""
        leftovers = self._take(lambda: False)
        assert not leftovers
