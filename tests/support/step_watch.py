"""Fails a rank of a double whose step uses a slow operator of Ascend's, or has to open a communicator."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from patches.devices.npu import NpuDevice
from patches.operators import reference
from tests.support import ai_cores, ledger
from tests.support.placement_guard import DEVICE, on_host

_SETTING_UP = ("self_test", "add_engine", "add_native_sampler", "load_checkpoint", "open_stream", "gemm_rate")
_OPEN = set()
_batches = []


def _communicator(func, args):
    """As ProcessGroupHCCL keys them: by group, and for a send that is not batched by its peer too."""
    boxed = next(item for item in args if isinstance(item, torch.ScriptObject) and "ProcessGroup" in str(item._type()))
    group, is_alone = dist.ProcessGroup.unbox(boxed), func.overloadpacket.__name__ in ("send", "recv_") and not _batches
    if group.size() == 1 or group.group_desc == "on the host":
        return None
    return group.group_name, group.group_desc, args[2] if is_alone else None


class StepWatch(TorchDispatchMode):
    def __init__(self, device, is_step):
        super().__init__()
        self.is_step, self.is_ascend = is_step, isinstance(device, NpuDevice)
        self.is_all_on_the_device = device.torch_device != DEVICE

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # in a backward pass, the placement guard would see the call twice
            if func.namespace == "c10d" and (key := _communicator(func, args)) and key not in _OPEN:
                if self.is_step:
                    self.refuse(f"a step opens the communicator {key}")
                _OPEN.add(key)
            result = func(*args, **kwargs)
            if self.is_step and self.is_ascend and func.namespace == "aten" and not ledger.THREAD.is_in_kernel:
                self._check_operator(func, args, kwargs, result)
        return result

    def _check_operator(self, func, args, kwargs, result):
        if not func.is_view and (reason := ai_cores.slow_path(func, args, result)):
            tensors = filter(torch.is_tensor, tree_leaves(args))
            if self.is_all_on_the_device or kwargs.get("device") == DEVICE or not all(map(on_host, tensors)):
                self.refuse(reason)

    def refuse(self, reason):
        raise AssertionError(reason)


def _note_batches():
    batch = dist.batch_isend_irecv

    def noted(operations):
        _batches.append(operations)
        try:
            return batch(operations)
        finally:
            _batches.pop()

    dist.batch_isend_irecv = noted


def watch(worker):
    """From now on, on the worker's thread and on the sampler's."""
    device, call, in_new_thread = worker.device, worker.call, worker.device.in_new_thread

    def watched(is_step, function, *arguments):
        with StepWatch(device, is_step):
            return function(*arguments)

    def causal_mask(*lengths, make=reference.causal_lower_right):
        with _disable_current_modes():  # under which torch cannot make this subclass of Tensor
            return make(*lengths)

    worker.call = lambda role, method, *arguments: watched(method not in _SETTING_UP, call, role, method, *arguments)
    device.in_new_thread = lambda function: in_new_thread(lambda: watched(True, function))
    reference.causal_lower_right = causal_mask
    _note_batches()
