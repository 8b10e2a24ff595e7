"""Real ranks in real processes, forked from a server that has imported Megatron once.

Starting Ray and importing Megatron in each worker would cost half a minute for every layout.
"""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from multiprocessing.connection import wait

from mindrl.cluster.interface import Cluster, by_layout
from mindrl.cluster.worker import Worker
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
        except Exception:
            reply = False, traceback.format_exc()
        connection.send_bytes(pickle.dumps(reply))


def _set_environment(worker, variables):
    os.environ.update(variables)


class _Call:
    def __init__(self, connections):
        self.connections, self.results = connections, {}

    def result(self):
        while waiting := [connection for connection in self.connections if connection not in self.results]:
            ready = wait(waiting, timeout=300)
            assert ready, f"ranks {[self.connections.index(connection) for connection in waiting]} hang"
            for connection in ready:
                succeeded, self.results[connection] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"rank {self.connections.index(connection)}: {self.results[connection]}"
        return [self.results[connection] for connection in self.connections]


class ForkedGroup:
    """Also runs a module's function on each rank, given the worker first. With no layout, it joins no group."""

    def __init__(self, size, parallel, device=None):
        self.size, self.connections, self.processes, self.last = size, [], [], None
        for _ in range(size):
            ours, theirs = CONTEXT.Pipe()
            self.processes.append(CONTEXT.Process(target=_serve, args=(theirs,), daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
        self.folder = tempfile.TemporaryDirectory()
        rendezvous, device = f"{self.folder.name}/store", device or get_device("cpu")
        if parallel:
            self.submit(None, "join", [(rank, size, rendezvous, device, 0, parallel) for rank in range(size)]).result()

    def submit(self, role, method, arguments):
        if self.last:
            self.last.result()
        for connection, own in zip(self.connections, arguments, strict=True):
            connection.send_bytes(pickle.dumps((role, method, own)))
        self.last = _Call(self.connections)
        return self.last

    def run(self, function, *arguments):
        return self.submit(None, function, [arguments] * self.size).result()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


class ForkedCluster(Cluster):
    def __init__(self, device, environment=()):
        self.device, self.environment, self.groups = device, dict(environment), []

    def start(self, pools):
        by_role = {}
        for pool in pools:
            for parallel, roles in by_layout(pool):
                self.groups.append(ForkedGroup(pool.devices, parallel, self.device))
                self.groups[-1].run(_set_environment, self.environment)
                by_role.update(dict.fromkeys(roles, self.groups[-1]))
        return by_role

    def rendezvous(self, workers):
        return f"{workers.folder.name}/sync"

    def close(self):
        for group in self.groups:
            group.close()
