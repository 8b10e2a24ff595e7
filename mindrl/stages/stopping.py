"""Stopping a run on a signal, once its step is saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mindrl.errors import RunError, WorkerError
from mindrl.host import SAME_SIGNAL_SECONDS

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, so that the step can finish and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []
    first_times: dict[int, float] = {}

    def note(number: int, frame: Any) -> None:
        if number in first_times:
            if number == signal.SIGINT and time.monotonic() - first_times[number] > SAME_SIGNAL_SECONDS:
                raise KeyboardInterrupt
            return
        first_times[number] = time.monotonic()
        received.append(number)
        with suppress(OSError):  # not print: the signal may have come in the middle of one
            os.write(2, b"\nstopping once this step is saved; Ctrl-C again stops without saving\n")

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
    try:
        yield received
    except WorkerError as error:
        if received:  # a run that was told to stop must not restart
            raise RunError(f"told to stop, but the step could not be saved: {error}") from error
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
