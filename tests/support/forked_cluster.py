"""Real ranks in real processes, forked from a server that has imported Megatron once.

Starting Ray and importing Megatron in each worker would cost half a minute for every layout.
"""

import multiprocessing
import os
import pickle
import socket
import tempfile
import threading
import traceback
import uuid
from collections import deque
from contextlib import suppress

from mindrl.cluster.interface import Cluster, by_layout
from mindrl.cluster.worker import Worker
from mindrl.errors import WorkerError
from mindrl.protocol.calls import wait_for_all
from patches import get_device

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["mindrl.models", "mindrl.training.megatron_engine", "mindrl.training.fsdp.engine", "torch._dynamo"]
)


def _serve(connection):
    import torch

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    worker = Worker()
    while True:
        role, method, arguments = pickle.loads(connection.recv_bytes())
        try:
            reply = True, method(worker, *arguments) if callable(method) else worker.call(role, method, *arguments)
        except Exception as error:
            reply = False, (traceback.format_exc(), getattr(error, "server", None))
        connection.send_bytes(pickle.dumps(reply))


def _set_environment(worker, variables):
    os.environ.update(variables)


class RankError(WorkerError, AssertionError):
    """A rank's death, or its exception with the whole traceback."""


class _Call:
    def __init__(self, group, ranks):
        # By rank. A failure is a traceback with the server at fault, or None for a death.
        self.group, self.ranks, self.results, self.failures = group, ranks, {}, {}

    @property
    def has_ended(self):
        return self.failures or len(self.results) == len(self.ranks)

    def result(self):
        with self.group.changed:
            has_ended = self.group.changed.wait_for(lambda: self.has_ended, timeout=300)
            assert has_ended, f"ranks {[rank for rank in self.ranks if rank not in self.results]} hang"
            if not self.failures:
                return [self.results[rank] for rank in self.ranks]
            dead = [rank for rank, failure in self.failures.items() if failure is None]
            rank = (dead or list(self.failures))[0]
        text, server = self.failures[rank] or ("died", None)
        error = RankError(f"rank {rank}: {text}")
        error.server = server
        raise error


class _Rank:
    """A process, and a thread that gives its replies to the calls that are out."""

    def __init__(self, number, changed):
        self.number, self.changed, self.calls, self.is_dead = number, changed, deque(), False
        self.connection, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with suppress(EOFError, OSError):
            while True:
                succeeded, value = pickle.loads(self.connection.recv_bytes())
                with self.changed:
                    call = self.calls.popleft()
                    (call.results if succeeded else call.failures)[self.number] = value
                    self.changed.notify_all()
        with self.changed:
            self.is_dead = True
            for call in self.calls:
                call.failures[self.number] = None
            self.changed.notify_all()

    def send(self, call, message):
        with self.changed:
            self.calls.append(call)
            if self.is_dead:
                call.failures[self.number] = None
        with suppress(OSError):
            self.connection.send_bytes(message)

    def kill(self):
        self.process.kill()
        self.process.join()


class ForkedGroup:
    """Also runs a module's function on each rank, given the worker first. With no layout, it joins no group."""

    def __init__(self, size, parallel, device=None, worlds=None):
        self.size, self.parallel, self.device, self.last = size, parallel, device or get_device("cpu"), None
        self.changed, self.sending = threading.Condition(), threading.Lock()
        self.ranks = [_Rank(rank, self.changed) for rank in range(size)]
        self.folder = tempfile.TemporaryDirectory()
        if parallel:
            wait_for_all([self.join(world) for world in worlds or [range(size)]])

    def new_file(self):
        return f"{self.folder.name}/{uuid.uuid4().hex}"

    def join(self, world):
        arguments, rendezvous = [None] * self.size, self.new_file()
        for place, rank in enumerate(world):
            arguments[rank] = place, len(world), rendezvous, self.device, 0, self.parallel
        return self.submit(None, "join", arguments)

    def submit(self, role, method, arguments):
        assert len(arguments) == self.size
        messages = {rank: pickle.dumps((role, method, own)) for rank, own in enumerate(arguments) if own is not None}
        with self.sending:
            self.last = _Call(self, list(messages))
            for rank, message in messages.items():
                self.ranks[rank].send(self.last, message)
            return self.last

    def wait_any(self, calls, timeout):
        with self.changed:
            return self.changed.wait_for(lambda: [index for index, call in enumerate(calls) if call.has_ended], timeout)

    def run(self, function, *arguments):
        return self.submit(None, function, [arguments] * self.size).result()

    def close(self):
        for rank in self.ranks:
            rank.kill()
        self.folder.cleanup()


class ForkedCluster(Cluster):
    def __init__(self, device, environment=()):
        self.device, self.environment, self.groups = device, dict(environment), []

    def start(self, pools):
        by_role = {}
        for pool in pools:
            for parallel, roles in by_layout(pool):
                self.groups.append(ForkedGroup(pool.devices, parallel, self.device, pool.worlds))
                self.groups[-1].run(_set_environment, self.environment)
                by_role.update(dict.fromkeys(roles, self.groups[-1]))
        return by_role

    def replace_workers(self, workers, world):
        for rank in world:
            workers.ranks[rank].kill()
            workers.ranks[rank] = _Rank(rank, workers.changed)
        joining = workers.join(world)
        workers.submit(
            None, _set_environment, [(self.environment,) if r in world else None for r in range(workers.size)]
        )
        return joining

    def rendezvous(self, workers):
        return workers.new_file()

    def close(self):
        for group in self.groups:
            group.close()
