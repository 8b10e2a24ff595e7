"""An SGLang server of our own, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from mindrl.errors import InputError
from mindrl.host import children_deaf_to_sigterm, ending_with_us
from mindrl.protocol.specs import EngineSpec
from mindrl.reporting.spool import new_server_key, open_log
from mindrl.sampling.sglang.client import LOG, Client, Transient
from patches import Device

# SGLang may live in an environment of its own, without mindrl. Its options come on the standard input, with their key.
_LAUNCH = """
import json, sys
from sglang.launch_server import run_server
from sglang.srt.server_args import ServerArgs
run_server(ServerArgs(**json.load(sys.stdin)))
"""
_TAIL_BYTES = 2**18
# When a scheduler fails, its parent goes on to log a signal or a closed pipe. Neither is the cause.
_EXCEPTION = re.compile(r"(?m)^(?!EOFError)[\w.]*(?:Error|Exception): .*")


def _environment(python: str) -> dict[str, str]:
    # SGLang builds its kernels with its environment's `ninja`. The interpreter is a link out of that folder.
    programs = os.path.dirname(os.path.abspath(shutil.which(python) or python))
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        **os.environ,
        "PATH": os.pathsep.join([programs, *os.get_exec_path()]),
        "PYTHONUNBUFFERED": "1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
    }


def sglang_options(spec: EngineSpec, folder: str, device: Device) -> dict[str, Any]:
    """The arguments of SGLang's `ServerArgs`, less its address and key. `folder` holds the config.json."""
    config, parallel = spec.rollout, spec.role_config.parallel
    assert config and config.max_model_len
    # On Ascend, latent attention's rope tables are plain attributes, which only a copy of the whole pool keeps.
    would_lose_rope = device.traits.sglang_sleep_loses_latent_rope and spec.model.shape.latent is not None
    keeps_weights = config.keeps_weights_asleep or would_lose_rope
    options = {
        "model_path": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "skip_server_warmup": True,
        "log_level": "warning",
        "device": device.name,
        "base_gpu_id": device.torch_device.index or 0,
        "dtype": spec.dtype,
        "tp_size": parallel.tp,
        "ep_size": parallel.ep,
        "mem_fraction_static": config.memory_fraction,
        # SGLang keeps a few places of the context to itself.
        "context_length": min(config.max_model_len + 8, spec.model.shape.context),
        "max_running_requests": config.sequences_at_a_time(device.traits),
        "chunked_prefill_size": config.max_batched_tokens,
        "disable_cuda_graph": config.eager,
        "disable_radix_cache": not config.prefix_caching,
        "enable_memory_saver": config.colocates_engine,
        "enable_weights_cpu_backup": config.colocates_engine and keeps_weights,
        "enable_fp32_lm_head": device.traits.engines_have_float32_head,  # as the trainer's logits are
        "enable_return_routed_experts": config.replay_routes,
        "enable_deterministic_inference": device.deterministic,
    }
    if spec.adapters:
        targets = sorted({name.split(".")[-2] for name in spec.adapters.weights})
        options |= {"enable_lora": True, "max_lora_rank": spec.adapters.rank, "lora_target_modules": targets}
    return options | config.engine_options


class Server:
    """The SGLang process of one replica. Making one launches it and waits until its `client` gets an answer."""

    def __init__(self, spec: EngineSpec, folder: str, device: Device, on_progress: Callable[[], None]) -> None:
        config = spec.rollout
        assert config
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        # The key keeps the machine's other users out.
        key = new_server_key()
        self.cleanup = ExitStack()
        options = {**sglang_options(spec, folder, device), "host": "127.0.0.1", "port": port, "api_key": key}
        self.client = Client(f"http://127.0.0.1:{port}", key, config.timeout, config.retries, is_ours=True)
        self.log = self.cleanup.enter_context(open_log(LOG))
        try:
            self._start(os.path.expanduser(config.python or sys.executable), options)
            self._wait(config.timeout, on_progress)
        except BaseException:
            self.close()
            raise

    def _start(self, python: str, options: dict[str, Any]) -> None:
        try:
            with children_deaf_to_sigterm():
                self.process = subprocess.Popen(
                    [python, "-c", _LAUNCH],
                    stdin=subprocess.PIPE,
                    stdout=self.log,
                    stderr=self.log,
                    env=_environment(python),
                    start_new_session=True,
                )
        except OSError as error:
            raise InputError(f"rollout.python cannot be run: {error}") from None
        self.log.write(f"SGLang is process {self.process.pid}, run by {python}\n".encode())
        self.cleanup.callback(self.process.wait)
        self.cleanup.enter_context(ending_with_us([psutil.Process(self.process.pid)], with_children=True))
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:  # it has exited already, and its log says why
            pipe.write(json.dumps(options).encode())

    def _wait(self, timeout: float, on_progress: Callable[[], None]) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self.check_alive()
            try:
                self.client.once("/model_info", None)
                return
            except Transient:
                time.sleep(0.2)
                on_progress()
        raise self.client.failure(f"SGLang did not start in {timeout:g} s (rollout.timeout){self._last_exception()}")

    def _last_exception(self) -> str:
        """The last exception in the server's log, after a colon, to end a message with; or nothing."""
        start = max(os.fstat(self.log.fileno()).st_size - _TAIL_BYTES, 0)
        found = _EXCEPTION.findall(os.pread(self.log.fileno(), _TAIL_BYTES, start).decode(errors="replace"))
        return f": {found[-1]}" if found else ""

    def check_alive(self) -> None:
        """If the server has exited, raise an error with the cause that its log gives."""
        code = self.process.poll()
        if code is None:
            return
        cause = self._last_exception()
        if "No module named 'sglang" in cause:
            raise InputError("rollout.engine is sglang, which is not installed; set rollout.python or rollout.urls")
        if cause.startswith(": TypeError") and "unexpected keyword" in cause:
            raise InputError(f"rollout.engine_options{cause}")
        raise self.client.failure(f"SGLang exited with code {code}{cause}")

    def close(self) -> None:
        """End the server with all of its child processes, and wait for it."""
        self.cleanup.close()
