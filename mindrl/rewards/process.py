"""A process that runs verifiers, one request at a time. The pool starts it with one end of a socket."""

import math
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from mindrl.errors import InputError
from mindrl.rewards.calling import BadReward, Caller


def _cap_memory(extra_mb: int) -> None:
    if sys.platform == "linux":
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        limit = psutil.Process().memory_info().data + extra_mb * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit if ceiling < 0 else min(limit, ceiling), ceiling))


def serve(connection: Connection) -> None:
    sys.path[:], functions, timeout, memory_mb = connection.recv()
    try:
        callers = [Caller(function.name, function.load(), options) for function, options in functions]
    except InputError as error:
        connection.send(("refused", str(error)))
        return
    _cap_memory(memory_mb)
    connection.send(("ready", [caller.needs_answer for caller in callers]))
    while True:
        index, sample = connection.recv()
        # The pool ends a late process. Should the driver be gone, the alarm does.
        signal.alarm(math.ceil(timeout) + 10)
        reply: tuple[str, object]
        try:
            reply = "scored", callers[index](sample)
        except BadReward as error:
            reply = "invalid", str(error)
        except Exception as error:
            reply = "error", f"{type(error).__name__}: {error}"[:300]
        signal.alarm(0)
        connection.send(reply)


def main() -> None:
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
