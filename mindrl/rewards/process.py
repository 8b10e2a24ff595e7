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

# Of a failure's description. The driver hides secrets in it before it shortens it further.
_MOST_CHARACTERS = 20_000


class _Memory:
    """The cap on this process's memory, and whether leaks have brought it near. Only Linux has such a cap."""

    def __init__(self, extra_mb: int) -> None:
        self.process = psutil.Process()
        self.limit = math.inf
        # The bytes in use after the latest first call of a verifier. Growth beyond that counts as a leak.
        self.settled = 0
        self.have_run: set[int] = set()
        if sys.platform == "linux":
            _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
            wanted = self.process.memory_info().data + extra_mb * 2**20
            self.limit = wanted if ceiling < 0 else min(wanted, ceiling)
            resource.setrlimit(resource.RLIMIT_DATA, (self.limit, ceiling))

    def is_running_out(self, verifier: int) -> bool:
        """Whether leaks have taken half of the free memory. It is asked after each call of a verifier.

        What a verifier keeps from its first call, such as a model that it loads, is no leak.
        """
        if self.limit == math.inf:
            return False
        used = self.process.memory_info().data
        if verifier not in self.have_run:
            self.have_run.add(verifier)
            self.settled = used
        return used - self.settled > (self.limit - self.settled) / 2


def serve(connection: Connection) -> None:
    """Load the verifiers that the pool sends, then answer its requests until the connection closes.

    A reply is (kind, content, whether this process should be replaced).
    """
    sys.path[:], functions, timeout, memory_mb = connection.recv()
    try:
        callers = [Caller(function.name, function.load(), options) for function, options in functions]
    except InputError as error:
        connection.send(("refused", str(error), True))
        return
    memory = _Memory(memory_mb)
    connection.send(("ready", [caller.needs_answer for caller in callers], False))
    while True:
        index, sample = connection.recv()
        # The pool ends a late process. Should the driver be gone, the alarm does.
        signal.alarm(math.ceil(timeout) + 10)
        content: object
        try:
            kind, content = "scored", callers[index](sample)
        except BadReward as error:
            kind, content = "invalid", str(error)[:_MOST_CHARACTERS]
        except MemoryError:
            kind, content = "memory", f"MemoryError: it needs over {memory_mb} MB (reward.memory_mb)"
        except Exception as error:
            kind, content = "error", f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS]
        signal.alarm(0)
        connection.send((kind, content, kind == "memory" or memory.is_running_out(index)))


def main() -> None:
    """The process's entry point. Its first argument is the socket's file descriptor."""
    # Slurm signals every process of a job, and the driver needs this one until it has saved.
    # With SIG_IGN, a verifier could not terminate its own children.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
