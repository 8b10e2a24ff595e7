"""Generating with SGLang's servers."""

import base64
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from mindrl.errors import WorkerError
from mindrl.host import DaemonThreads
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import ServerLauncher
from mindrl.protocol.specs import EngineSpec
from mindrl.sampling.dispatch import Dispatcher
from mindrl.sampling.host_group import HostGroup
from mindrl.sampling.looping import LoopingSampler
from mindrl.sampling.sglang.client import Transient
from mindrl.sampling.sglang.engine import SglangEngine
from mindrl.sampling.sglang.server import Server
from patches import Device

# A step waits this long for a sample to finish. New requests wait behind it.
_STEP_SECONDS = 0.02


@dataclass
class _Sample:
    """One HTTP request, with its further tries."""

    # The index of its server.
    server: int
    request: Request
    position: int
    # SGLang's `rid` of the latest try. It would refuse a second request of that name.
    name: str = ""
    is_pausing: bool = False


class _Servers:
    """A rank's servers, as the loop steps them: one HTTP request for each sample, to the server that has room."""

    def __init__(self, rank: SglangEngine) -> None:
        self.rank, self.clients = rank, rank.clients
        self.dispatcher = Dispatcher(len(self.clients), rank.max_sequences if rank.config.urls else None)
        self.threads = DaemonThreads(2 * rank.max_sequences * len(self.clients))
        self.running: dict[Future[Response], _Sample] = {}
        self.finished: list[Response] = []

    @property
    def is_busy(self) -> bool:
        return bool(self.running)

    def submit(self, requests: list[Request]) -> None:
        if not self.clients:
            return
        for index, request in self.dispatcher.deal(requests):
            for position in request.positions:
                sample = _Sample(index, request, position)
                self.running[self.threads.submit(self._generate, sample)] = sample

    def _generate(self, sample: _Sample) -> Response:
        client, request, position = self.clients[sample.server], sample.request, sample.position
        settings = request.settings
        options = {
            "max_new_tokens": request.budget,
            "temperature": settings.temperature,
            "top_k": settings.top_k if settings.top_k > 0 else -1,
            "top_p": settings.top_p,
            "min_p": settings.min_p,
            "sampling_seed": request.sample_seed(position),
            "stop_token_ids": sorted(settings.stop_ids),
            "no_stop_trim": True,
        }
        body = {"input_ids": request.prompt_ids.tolist(), "sampling_params": options, "return_logprob": True}
        body |= {"return_routed_experts": self.rank.config.replay_routes, "lora_path": self.rank.adapter}

        def attempt() -> Response:
            sample.name = uuid.uuid4().hex
            if sample.is_pausing:
                return Response.not_begun(request.group, position)
            return self._read(client.once("/generate", {**body, "rid": sample.name}), sample)

        return client.retrying("/generate", attempt)

    def _read(self, reply: Any, sample: _Sample) -> Response:
        request, position = sample.request, sample.position
        try:
            information = reply["meta_info"]
            finish = information["finish_reason"]["type"]
            drawn = information.get("output_token_logprobs") or []  # each begins (log-prob, token id)
            ids = np.array([one[1] for one in drawn], np.int32)
            logprobs = np.array([one[0] for one in drawn], np.float32)
        except (KeyError, TypeError, IndexError, ValueError):
            raise Transient(f"its answer is no sample: {str(reply)[:200]}") from None
        if finish == "abort" and sample.is_pausing:
            # SGLang does not check an aborted request's last token for a stop, so that one is drawn again.
            return Response(request.group, position, ids[:-1], logprobs[:-1], "paused")
        if finish not in ("stop", "length") or not len(ids):
            raise Transient(f"it returned {len(ids)} tokens, for the reason {information['finish_reason']}")
        routes = None
        if self.rank.config.replay_routes:
            flat = np.frombuffer(base64.b64decode(information.get("routed_experts") or ""), np.int32)
            routes = self.rank.checked_routes(flat, len(request.prompt_ids) + len(ids) - 1)
        self.rank.count_work(request, position, len(ids))
        return Response(request.group, position, ids, logprobs, finish, routes)

    def _collect(self) -> None:
        done = wait(self.running, _STEP_SECONDS, FIRST_COMPLETED).done
        if self.rank.server:
            self.rank.server.check_alive()
        for future in done:
            sample = self.running.pop(future)
            self.dispatcher.finish(sample.server, sample.request.group)
            self.finished.append(future.result())

    def step(self) -> None:
        for sample in self.running.values():
            if sample.is_pausing and sample.name:  # in every step, since the request may have been on its way
                self.clients[sample.server].post("/abort_request", rid=sample.name)
        self._collect()
        self.submit([])

    def stop_trying(self) -> None:
        """Send no request that has not been sent, nor any again."""
        for sample in self.running.values():
            sample.is_pausing = True

    def abort_all(self) -> None:
        """Have the servers end all of their requests."""
        for client in self.clients:
            client.post("/abort_request", abort_all=True)

    def pause(self) -> None:
        self.stop_trying()
        for request in self.dispatcher.withdraw():
            self.finished += [Response.not_begun(request.group, position) for position in request.positions]
        while self.running:
            self.abort_all()  # again and again, for the same reason
            self._collect()

    def pause_group(self, group: int) -> None:
        for sample in self.running.values():
            if sample.request.group == group:
                sample.is_pausing = True


class SglangSampler(LoopingSampler, SglangEngine, ServerLauncher):
    """Generates on the rank that has the `clients`. The loops of the other ranks have nothing to do."""

    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        super().__init__(spec, device, on_progress)
        self._start_serving()

    def _start_serving(self) -> None:
        self.servers = _Servers(self)
        self.start_loop(self.servers, HostGroup(), answers=True, name="SGLang")

    def _end_serving(self) -> None:
        self.end_loop()
        self.servers.stop_trying()

    def stop_sampling(self) -> None:
        super().stop_sampling()
        if self.server:
            self.server.check_alive()

    def relaunch(self) -> None:
        self._end_serving()
        self.device.api.empty_cache()
        dist.barrier(self.replica)  # the server measures the free memory of all the replica's devices
        if self.server:
            self.server.close()
            self.server = Server(self.spec, self.folder.name, self.device, self.on_progress)
            self.clients = [self.server.client]
        self.adapter = None
        self.sleep()
        self._start_serving()

    def close(self) -> None:
        self._end_serving()
        with suppress(WorkerError):  # the servers may be why the run is ending
            if self.servers.is_busy and not self.server:
                self.servers.abort_all()
        super().close()
