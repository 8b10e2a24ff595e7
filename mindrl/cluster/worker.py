"""One rank: its device, its process groups, and the engines of the roles that share it.

torch is imported late, so that a new process can set its environment first.
"""

from __future__ import annotations

import os
import socket
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindrl.config.schema import Parallel
    from mindrl.training.spec import EngineSpec
    from patches import Device
    from patches.selftest.finding import Finding

# The driver watches for hangs, and can tell a slow rank from a stuck one. A collective's own limit cannot.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# Where ranks find each other: rank 0's host and port; a file, on one machine; or nothing, for one rank.
# A file, because torch's TCP store asks DNS for its peer's name even on loopback.
Meeting = tuple[str, int] | str | None


class Worker:
    def __init__(self) -> None:
        self.progress = 0
        self.engines: dict[str, Any] = {}
        self.store: Any = None
        self.profile = ExitStack()

    def call(self, role: str | None, method: str, *arguments: Any) -> Any:
        self._advance()
        try:
            return getattr(self.engines[role] if role else self, method)(*arguments)
        finally:
            self._advance()

    def _advance(self) -> None:
        self.progress += 1

    def open_store(self, rank: int, host: str) -> tuple[str, int] | None:
        """On rank 0: where the other ranks find it. Left to itself, torch would listen on every interface."""
        import torch.distributed as dist

        if rank:
            return None
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, rank: int, size: int, meeting: Meeting, device: Device, index: int, parallel: Parallel) -> None:
        import torch.distributed as dist

        import patches

        if not isinstance(meeting, tuple):
            interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            for variable in filter(None, ("GLOO_SOCKET_IFNAME", device.interface_variable)):
                os.environ.setdefault(variable, interface)
        self.device = device
        device.on_notice = None  # the driver says each once, for all ranks
        self.device.select(index)
        patches.apply_patches(self.device)
        self._advance()

        from megatron.core import parallel_state, tensor_parallel

        if isinstance(meeting, tuple):
            self.store = self.store or dist.TCPStore(*meeting, timeout=_COLLECTIVE_TIMEOUT)
        else:
            self.store = dist.FileStore(meeting, size) if meeting else dist.HashStore()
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

    def add_engine(self, role: str, spec: EngineSpec) -> None:
        import warnings

        from mindrl.training.engine import MegatronEngine

        # Megatron's advice on Transformer Engine and CUDA settings, and torch's notices about Megatron's calls.
        warnings.filterwarnings("ignore", module=r"(megatron|torch\.distributed)\.")
        self.engines[role] = MegatronEngine(spec, self.device, self._advance)

    def close(self) -> None:
        import torch.distributed as dist
        from megatron.core import parallel_state

        import patches

        self.profile.close()
        self.engines.clear()
        if dist.is_initialized():
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
        patches.undo_patches()
