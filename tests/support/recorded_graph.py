"""Stands for a device's graph, with its rules: the host's values are frozen, and nothing may wait for the device."""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_WAITS = ("_local_scalar_dense", "nonzero", "lift_fresh", "equal", "masked_select")


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in _WAITS:
            in_a_double = any("torch_npu_double" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            assert in_a_double, f"{func} cannot be captured"
        result = func(*args, **kwargs or {})
        if func.overloadpacket is not torch.ops.aten.set_:
            # Aliases, since a tensor's shape or storage may be changed later.
            self.calls.append(
                (func, *tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, result in self.calls:
                for new, old in zip(tree_leaves(func(*args, **kwargs)), tree_leaves(result), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
