"""Generating with SGLang's servers."""

import base64
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from mindrl.errors import WorkerError
from mindrl.host import DaemonThreads
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.specs import EngineSpec
from mindrl.sampling.sglang.client import Client, Transient
from mindrl.sampling.sglang.engine import SglangEngine
from patches import Device

_NO_IDS = np.zeros(0, np.int32)
_NO_LOGPROBS = np.zeros(0, np.float32)


class SglangSampler(SglangEngine):
    """Generates by one HTTP request for each sample."""

    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        super().__init__(spec, device, on_progress)
        # Some more than the servers decode at a time, so that they never wait for a request.
        self.threads = DaemonThreads(2 * self.max_sequences * len(self.clients))
        self.round_robin = cycle(self.clients)
        self.outstanding: set[Future[Response]] = set()
        self.pausing = False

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
        super().close()
