"""Several ranks on one GPU, joined by real NCCL.

NCCL refuses two ranks of one host on the same GPU. Told that each has a host of its own, it joins them by sockets.
"""

import os

from mindrl.cluster import connect
from tests.support.forked_cluster import ForkedCluster


def _become_a_host(worker):
    os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")


class SharedGpuCluster(ForkedCluster):
    def start(self, pools):
        by_role = super().start(pools)
        for group in self.groups:
            group.run(_become_a_host)
        return by_role


def pretend_to_have(devices, device, monkeypatch):
    """Runs of several devices then put all of their ranks on the first GPU."""
    usual = connect._cluster

    def choose(recipe, kind, pools):
        if kind.name == device.name and sum(pool.devices for pool in pools) > 1:
            return SharedGpuCluster(kind, recipe.cluster.env)
        return usual(recipe, kind, pools)

    monkeypatch.setattr(connect, "_cluster", choose)
    monkeypatch.setattr(type(device), "count", lambda self: devices)
    # Otherwise importing Megatron starts CUDA in the server that the ranks are forked from.
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
