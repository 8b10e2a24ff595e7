"""One rank: its device, its process groups, and the engines of the roles that share it.

torch is imported late, so that a new process can set its environment first.
"""

from __future__ import annotations

import os
import socket
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from mindrl.host import importing
from mindrl.rollout.requests import NATIVE_SAMPLER
from mindrl.training.backends import engine_class

if TYPE_CHECKING:
    from mindrl.cluster.interface import Meeting
    from mindrl.config.schema import Parallel
    from mindrl.rollout.sync.plan import BucketPlan
    from mindrl.rollout.sync.stream import WeightStream
    from mindrl.training.spec import EngineSpec, NativeSamplerSpec, Payload
    from patches import Device
    from patches.selftest.finding import Finding

# The driver watches for hangs, and can tell a slow rank from a stuck one. A collective's own limit cannot.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


def _own_address(meeting: Meeting) -> str:
    if not isinstance(meeting, tuple):
        return "127.0.0.1"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect(meeting)  # sends nothing
        return route.getsockname()[0]


def _interface_of(address: str) -> str:
    return next(name for name, held in psutil.net_if_addrs().items() if any(one.address == address for one in held))


def _keep_to_one_network(meeting: Meeting, backend_variable: str | None) -> None:
    """That which reaches rank 0. Between nodes, the device's own backend knows better."""
    address = _own_address(meeting)
    # Left to itself, gloo takes the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
    for variable in ("GLOO_SOCKET_IFNAME", None if isinstance(meeting, tuple) else backend_variable):
        if variable and variable not in os.environ:
            os.environ[variable] = _interface_of(address)
    # And vLLM finds its address by routing towards a public DNS server.
    os.environ.setdefault("VLLM_HOST_IP", address)


def _store(meeting: Meeting, size: int) -> Any:
    import torch.distributed as dist

    if isinstance(meeting, tuple):
        return dist.TCPStore(*meeting, timeout=_COLLECTIVE_TIMEOUT)
    return dist.FileStore(meeting, size) if meeting else dist.HashStore()


class Worker:
    def __init__(self) -> None:
        self.progress = 0
        self.engines: dict[str, Any] = {}
        self.store: Any = None
        self.stream: WeightStream | None = None
        self.profile = ExitStack()

    def call(self, role: str | None, method: str, *arguments: Any) -> Any:
        self._advance()
        try:
            return getattr(self.engines[role] if role else self, method)(*arguments)
        finally:
            self._advance()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a module's function on this rank, with the worker first."""
        return function(self, *arguments)

    def _advance(self) -> None:
        self.progress += 1

    def open_store(self, rank: int, host: str) -> tuple[str, int] | None:
        """On rank 0: where the other ranks find it."""
        from mindrl.cluster.side_groups import listening_store

        if rank:
            return None
        self.store, port = listening_store(host)
        return host, port

    def join(self, rank: int, size: int, meeting: Meeting, device: Device, index: int, parallel: Parallel) -> None:
        import torch.distributed as dist

        import patches

        _keep_to_one_network(meeting, device.interface_variable)
        for name, value in device.worker_environment.items():
            os.environ.setdefault(name, value)
        self.device = device
        device.on_notice = None  # the driver says each once, for all ranks
        self.device.select(index)
        with importing("megatron.core"):
            patches.apply_patches(self.device)
        self._advance()

        from megatron.core import parallel_state, tensor_parallel

        # Megatron's advice on Transformer Engine and CUDA settings, and torch's notices about Megatron's calls.
        warnings.filterwarnings("ignore", module=r"(megatron|torch\.distributed)\.")
        self.store = self.store or _store(meeting, size)
        dist.init_process_group(
            self.device.backend, store=self.store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=parallel.etp,
            distributed_timeout_minutes=_COLLECTIVE_TIMEOUT // timedelta(minutes=1),
        )
        # Nothing is random, but Megatron forks this generator around dropout and recompute.
        tensor_parallel.model_parallel_cuda_manual_seed(0)

    def self_test(self, dtype: str, quick: bool) -> list[Finding]:
        from mindrl.cluster.self_test import check_rank

        return check_rank(self.device, dtype, quick, self._advance)

    def start_profile(self, folder: Path) -> None:
        self.profile.enter_context(self.device.profile(folder))

    def stop_profile(self) -> None:
        self.profile.close()

    def choose_gemm(self, choice: str, hidden_size: int, dtype: str) -> str:
        import torch

        return self.device.choose_gemm(choice, hidden_size, getattr(torch, dtype))

    def gemm_rate(self, dtype: str) -> float:
        import torch

        return self.device.gemm_rate(getattr(torch, dtype))

    def free_memory(self) -> int:
        return self.device.free_memory()

    def add_engine(self, role: str, spec: EngineSpec) -> None:
        from mindrl.cluster.communicators import open_for_engine

        if not spec.rollout:
            open_for_engine(self.device, spec)
        kind = engine_class(spec.rollout.engine if spec.rollout else spec.role.backend, self.device.name)
        self.engines[role] = kind(spec, self.device, self._advance)

    def add_native_sampler(self, role: str, spec: NativeSamplerSpec) -> None:
        """It samples from the model of `role`."""
        from mindrl.cluster.communicators import open_for_native_sampler
        from mindrl.sampling.native.sampler import NativeSampler

        open_for_native_sampler(self.device)
        self.engines[NATIVE_SAMPLER] = NativeSampler(self.engines[role], spec)

    def open_stream(
        self,
        plans: dict[Payload, list[BucketPlan]],
        senders: list[int],
        size: int,
        meeting: Meeting,
        rank: int | None,
        on_host: bool,
    ) -> None:
        """Join the `size` ranks between which weights are synced, unless `rank` is None."""
        import torch
        import torch.distributed as dist

        from mindrl.cluster.communicators import open_group
        from mindrl.cluster.side_groups import side_group
        from mindrl.rollout.sync.stream import WeightStream

        if rank is None:
            return
        backend, device = ("gloo", torch.device("cpu")) if on_host else (self.device.backend, self.device.torch_device)
        group = (
            side_group("sync", _store(meeting, size), rank, size, backend, _COLLECTIVE_TIMEOUT) if size > 1 else None
        )
        open_group(self.device, None if on_host else group)
        actor_rank = dist.get_rank() if "actor" in self.engines else None
        self.stream = WeightStream(plans, group, senders, actor_rank, device, self._advance)

    def sync_weights(self, version: int, payload: Payload) -> None:
        if not self.stream:
            return
        actor, sampler = self.engines.get("actor"), self.engines.get("sampler")
        with actor.blocks(payload) if actor else nullcontext({}) as own:
            buckets = self.stream.buckets(own, payload, receives=sampler is not None)
            if sampler:
                sampler.load_weights(buckets, version, payload)
            for _ in buckets:
                pass

    def close_sampler(self) -> None:
        """A server of ours must end, and somebody else's must be left as it was found."""
        if close := getattr(self.engines.pop("sampler", None), "close", None):
            close()

    def close(self) -> None:
        import torch.distributed as dist
        from megatron.core import parallel_state

        import patches

        self.profile.close()
        self.close_sampler()
        for engine in reversed(self.engines.values()):  # the native sampler before the engine whose model it borrows
            engine.close()
        self.engines.clear()
        if dist.is_initialized():
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
        patches.undo_patches()
