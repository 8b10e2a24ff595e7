"""The CPU's counterpart of `torch.cuda`."""

import resource
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch


class _Stream:
    """Stands for streams and events: host work is done when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _done(self, *args: Any, **kwargs: Any) -> "_Stream":
        return self

    record = record_event = wait = wait_event = wait_stream = synchronize = _done


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _memory(device: Any = None) -> int:
    return psutil.Process().memory_info().rss


def _peak_memory(device: Any = None) -> int:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def _free_and_total_memory(device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


_STREAM = _Stream()
HOST_API = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=_nothing,
    synchronize=_nothing,
    empty_cache=_nothing,
    is_current_stream_capturing=lambda: False,
    manual_seed=torch.default_generator.manual_seed,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    mem_get_info=_free_and_total_memory,
    memory_allocated=_memory,
    memory_reserved=_memory,
    max_memory_allocated=_peak_memory,
    max_memory_reserved=_peak_memory,
    Stream=_Stream,
    Event=_Stream,
    current_stream=lambda device=None: _STREAM,
    default_stream=lambda device=None: _STREAM,
    stream=lambda stream: nullcontext(),
)
