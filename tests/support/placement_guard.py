"""Tells host tensors from device tensors where both are on the CPU, and refuses to mix them as an accelerator would."""

import inspect
import traceback
from itertools import islice
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support import ledger

DEVICE = torch.device("cpu", 1)
_HOST = torch.device("cpu")
_MAY_MIX = ("copy_", "_has_compatible_shallow_copy_type", "__set__", "split", "tensor_split")
# Each needs a device tensor's values on the host, to return them or to size its result.
_READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "masked_select", "unique", "bincount"),
}
_COLLECTIVES = "torch.distributed.distributed_c10d"


class WrongDevice(AssertionError):
    pass


def on_host(tensor):
    storage = tensor.untyped_storage()
    # Memory that numpy or a file owns cannot be resized.
    return getattr(storage, "on_host", not storage.resizable())


def _tensors(items):
    return [item for item in tree_leaves(items) if isinstance(item, torch.Tensor) and not item.is_meta]


def _sends_objects():
    """torch pickles them into tensors on the backend's own device, which for gloo is the host."""
    callers = traceback.walk_stack(inspect.currentframe().f_back)
    return any("object" in frame.f_code.co_name for frame, _ in islice(callers, 9))


class PlacementGuard(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func == torch.Tensor.device.__get__:
            return func(*args) if args[0].is_meta else _HOST if on_host(args[0]) else DEVICE
        if func in (torch.autograd.backward, torch.Tensor.backward, torch.autograd.grad):
            # A mode is off within its own handler, and the backward pass is to be watched too.
            with mock.patch.object(torch.autograd, "_engine_run_backward", self._run_backward):
                return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        to_host = self._destination(name, args, kwargs, inputs)
        if inputs or name in ("tensor", "as_tensor"):
            self._note_waits(name, args, kwargs, inputs, to_host)
        if name == "pin_memory":
            result = args[0].clone()
            result.untyped_storage().is_pinned_here = True
        elif name in ("to", "cpu") and inputs and to_host != on_host(args[0]):
            result = func(*args, **kwargs).clone()
        else:
            self._check(func, name, args, kwargs, inputs)
            result = func(*args, **kwargs)
            # torch copies from "cpu" to "cpu:1". On a device, a tensor that is there already is returned as it is.
            if name == "to" and result.dtype == args[0].dtype and not kwargs.keys() & {"copy", "memory_format"}:
                result = args[0]
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            if id(tensor.untyped_storage()) not in old and name != "__get__":
                tensor.untyped_storage().on_host = to_host
        return result

    def _run_backward(self, *args, **kwargs):
        with self:
            return torch.autograd.graph._engine_run_backward(*args, **kwargs)

    def _note_waits(self, name, args, kwargs, inputs, to_host):
        """As on CUDA, a copy waits unless it is `non_blocking`, and its side on the host is pinned."""
        if name in _READS and not on_host(inputs[0]):
            ledger.note_wait(name)
        elif name in ("tensor", "as_tensor") and not to_host and all(map(on_host, inputs)):
            ledger.note_wait("a tensor is made from the host's numbers")
        elif name in ("__getitem__", "__setitem__") and not on_host(args[0]):
            if any(index.dtype == torch.bool or on_host(index) for index in _tensors(args[1])):
                ledger.note_wait("an index is a mask, or on the host")
        elif name in ("to", "cpu", "copy_"):
            source, lands_on_host = (args[1], on_host(args[0])) if name == "copy_" else (args[0], to_host)
            if torch.is_tensor(source) and on_host(source) != lands_on_host:
                hosted = args[0] if lands_on_host else source
                # torch pins the result of a non-blocking `to` itself.
                is_pinned = hasattr(hosted.untyped_storage(), "is_pinned_here") or (name == "to" and lands_on_host)
                if not (kwargs.get("non_blocking") and is_pinned):
                    ledger.note_wait(f"a blocking {name}")

    def _destination(self, name, args, kwargs, inputs):
        named = [
            kwargs.get("device"),
            *(item for item in args if name == "to" and isinstance(item, str | torch.device)),
        ]
        if device := next((item for item in named if item is not None), None):
            assert "cuda" not in str(device), f"{name} asks for {device}"
            return torch.device(device) != DEVICE
        return name == "cpu" or all(map(on_host, inputs))

    def _check(self, func, name, args, kwargs, inputs):
        hosted = [tensor for tensor in inputs if on_host(tensor)]
        if name in ("numpy", "__array__") and not hosted:
            raise WrongDevice("a device tensor is read as an array")
        if getattr(func, "__module__", "") == _COLLECTIVES and hosted and not _sends_objects():
            if any(getattr(item, "group_desc", "") == "on the host" for item in (*args, *kwargs.values())):
                return
            raise WrongDevice(f"{name} is given a host tensor")
        # Host scalars go anywhere, and a host index may index a device tensor.
        indexes = name in ("__getitem__", "__setitem__") and not on_host(args[0])
        if any(tensor.dim() for tensor in hosted) and len(hosted) < len(inputs) and not (indexes or name in _MAY_MIX):
            raise WrongDevice(f"{name} mixes host and device tensors")
