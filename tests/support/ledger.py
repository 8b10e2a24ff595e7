"""What a double's device has been asked to do: launches, waits of the host, and keys read."""

import threading
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

LAUNCHES = Counter()
WAITS = []
# For each call of Ascend's paged attention, the keys that it loaded for each row.
KEYS_READ = []
# They only hand out memory, or look at it in another way.
_NO_LAUNCH = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "set_")


class _Thread(threading.local):
    is_in_kernel = False
    # The graph that is being captured.
    graph = None


THREAD = _Thread()


@contextmanager
def inside_a_kernel():
    """What a double does to work a kernel's result out is not the product's doing."""
    before, THREAD.is_in_kernel = THREAD.is_in_kernel, True
    try:
        yield
    finally:
        THREAD.is_in_kernel = before


def note_wait(reason):
    if not THREAD.is_in_kernel:
        assert not THREAD.graph, f"a wait cannot be captured: {reason}"
        WAITS.append(reason)


def launch(name, kernel, *args, **kwargs):
    """A kernel of Triton's or a vendor's."""
    LAUNCHES[name] += 1
    with inside_a_kernel():
        result = kernel(*args, **kwargs)
        if THREAD.graph:
            THREAD.graph.add(name, kernel, args, kwargs, result)
    return result


class CountingAten(TorchDispatchMode):
    """Counts torch's own kernels too, but for collectives."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (THREAD.is_in_kernel or func.is_view or func.namespace == "c10d" or name in _NO_LAUNCH):
            LAUNCHES[name] += 1
        with torch._C.DisableTorchFunction():  # in a backward pass, the placement guard would see the call twice
            return func(*args, **kwargs or {})
