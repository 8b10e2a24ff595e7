"""One rank's view of SGLang. A replica's first rank runs its server; with URLs, rank 0 speaks to them all."""

import base64
import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np
import torch.distributed as dist

from checkpoint_convert.adapters import PEFT_PREFIX
from mindrl.errors import WorkerError
from mindrl.host import DaemonThreads
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.specs import EngineSpec
from mindrl.protocol.weight_sync import Bucket, Payload
from mindrl.sampling.served import ServedSampler
from mindrl.sampling.sglang import weights
from mindrl.sampling.sglang.client import Client, Transient
from mindrl.sampling.sglang.server import Server
from patches import Device

_NO_IDS = np.zeros(0, np.int32)
_NO_LOGPROBS = np.zeros(0, np.float32)


class SglangSampler(ServedSampler):
    """Generates by one HTTP request for each sample. A rank with no `clients` only takes part in weight sync."""

    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        super().__init__(spec, device, on_progress)
        config = self.config
        tp = spec.role_config.parallel.tp
        self.adapter: str | None = None
        self.server: Server | None = None
        self.broadcaster: weights.Broadcaster | None = None
        if config.urls:
            key = os.environ.get("SGLANG_API_KEY")
            urls = config.urls if dist.get_rank() == 0 else []
            self.clients = [Client(url, key, config.timeout, config.retries) for url in urls]
            self.sizes = [client.get("/server_info")["tp_size"] for client in self.clients]
        else:
            self.replica = dist.new_subgroups(tp, backend="gloo")[0]
            self.clients, self.sizes = [], []
            if dist.get_rank() % tp == 0:
                self.server = Server(spec, self.folder.name, device, on_progress)
                self.clients, self.sizes = [self.server.client], [tp]
        # Some more than the servers decode at a time, so that they never wait for a request.
        self.threads = DaemonThreads(2 * self.max_sequences * len(self.clients))
        self.round_robin = cycle(self.clients)
        self.outstanding: set[Future[Response]] = set()
        self.pausing = False
        # The parts of the server's memory that are released: `weights` and `kv_cache`.
        self.sleeping: set[str] = set()
        if config.colocates_engine:
            self.sleep()

    def _tell_all(self, route: str, **body: Any) -> None:
        for client in self.clients:
            client.post(route, **body)

    def load_weights(self, buckets: Iterator[Bucket], version: int, payload: Payload) -> None:
        servers = list(zip(self.clients, self.sizes, strict=True))
        self._wake("weights")
        if payload == "adapters":
            assert self.spec.adapters
            tensors = {PEFT_PREFIX + name: t.to("cpu", copy=True) for bucket in buckets for name, t in bucket.items()}
            self._unload_adapter()
            self.adapter = f"mindrl-{version}"
            weights.send_adapter(self.adapter, self.spec.adapters.peft_config(""), tensors, servers)
        else:
            self._reload(buckets, servers)
        self._tell_all("/update_weight_version", new_version=str(version))
        if not self.sleeping:
            self._tell_all("/flush_cache?timeout=30")

    def _unload_adapter(self) -> None:
        if self.adapter:
            self._tell_all("/unload_lora_adapter", lora_name=self.adapter)

    def _reload(self, buckets: Iterator[Bucket], servers: list[tuple[Client, int]]) -> None:
        """Replace the servers' weights, bucket by bucket. `servers` come with their TP sizes."""
        on_host = self.config.sync.transport == "host"
        if self.config.urls and servers and not on_host:
            self.broadcaster = self.broadcaster or weights.Broadcaster(servers, self.device.backend)
        self._tell_all("/begin_weight_update")
        for bucket in buckets:
            self.device.api.synchronize()  # another process will read it
            if self.broadcaster:
                self.broadcaster.send(bucket)
            elif on_host or self.config.urls:
                weights.send_by_value(bucket, servers)
            else:
                weights.send_by_handle(bucket, next(iter(self.clients), None), self.replica)
        self._tell_all("/end_weight_update")

    def sleep(self) -> None:
        self._tell_all("/flush_cache?timeout=30")
        self._tell_all("/release_memory_occupation", tags=["weights", "kv_cache"])
        self.sleeping = {"weights", "kv_cache"}

    def _wake(self, part: str) -> None:
        if part in self.sleeping:
            self.device.api.empty_cache()
            dist.barrier(self.replica)  # all of the replica's devices have made room
            self._tell_all("/resume_memory_occupation", tags=[part])
            self.sleeping.remove(part)

    def wake(self) -> None:
        self._wake("weights")
        self._wake("kv_cache")

    def start_sampling(self, requests: list[Request]) -> None:
        if not self.clients:
            return
        for request in requests:
            client = next(self.round_robin)  # a group stays together, to share its prompt in the prefix cache
            for position in request.positions:
                self.outstanding.add(self.threads.submit(self._generate, client, request, position))

    def _generate(self, client: Client, request: Request, position: int) -> Response:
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
        body |= {"return_routed_experts": self.config.replay_routes, "lora_path": self.adapter}

        def attempt() -> Response:
            if self.pausing:
                return Response(request.group, position, _NO_IDS, _NO_LOGPROBS, "paused")
            return self._read(client.once("/generate", body), request, position)

        return client.retrying("/generate", attempt)

    def _read(self, reply: Any, request: Request, position: int) -> Response:
        try:
            information = reply["meta_info"]
            finish = information["finish_reason"]["type"]
            drawn = information.get("output_token_logprobs") or []  # each begins (log-prob, token id)
            ids = np.array([one[1] for one in drawn], np.int32)
            logprobs = np.array([one[0] for one in drawn], np.float32)
        except (KeyError, TypeError, IndexError, ValueError):
            raise Transient(f"its answer is no sample: {str(reply)[:200]}") from None
        if finish == "abort" and self.pausing:
            return Response(request.group, position, ids, logprobs, "paused")
        if finish not in ("stop", "length") or not len(ids):
            raise Transient(f"it returned {len(ids)} tokens, for the reason {information['finish_reason']}")
        routes = None
        if self.config.replay_routes:
            flat = np.frombuffer(base64.b64decode(information.get("routed_experts") or ""), np.int32)
            routes = self.checked_routes(flat, len(request.prompt_ids) + len(ids) - 1)
        self.count_work(request, position, len(ids))
        return Response(request.group, position, ids, logprobs, finish, routes)

    def sample(self) -> list[Response]:
        done, self.outstanding = wait(self.outstanding, 0.1, FIRST_COMPLETED)
        if self.server:
            self.server.check_alive()
        return [future.result() for future in done]

    def pause(self) -> list[Response]:
        self.pausing = True
        responses = []
        while self.outstanding:
            # Again and again, since a request may have been on its way.
            self._tell_all("/abort_request", abort_all=True)
            responses += self.sample()
        self.pausing = False
        return responses

    def close(self) -> None:
        self.pausing = True
        with suppress(WorkerError):  # the servers may be why the run is ending
            if self.outstanding and not self.server:
                self._tell_all("/abort_request", abort_all=True)
            if self.broadcaster:
                self.broadcaster.close()
            if not self.server:
                self._unload_adapter()
        if self.server:
            self.server.close()
        super().close()
