"""The NPU and CUDA devices, with all their own code, over stand-ins on the CPU. They are for forked ranks only."""

import os
import sys
import types
from collections import Counter

import torch

from patches import Kernel
from patches.devices.cuda import CudaDevice
from patches.devices.host_api import HOST_API
from patches.devices.npu import NpuDevice
from tests.support import torch_npu_double
from tests.support.placement_guard import DEVICE, PlacementGuard
from tests.support.recorded_graph import RecordedGraph

_API = types.SimpleNamespace(
    **{**vars(HOST_API), "device_count": lambda: 8},
    get_device_capability=lambda: (9, 0),
    get_device_properties=lambda index: types.SimpleNamespace(name="double", total_memory=64e9),
    set_compile_mode=lambda jit_compile: None,
    CUDAGraph=RecordedGraph,
    NPUGraph=RecordedGraph,
    graph=lambda graph, capture_error_mode: graph,
)
# Questions that torch itself asks everywhere, and that start nothing.
_HARMLESS = ("is_available", "is_initialized")
KERNEL_CALLS = Counter()


def _trap_cuda():
    def trap(name):
        def reached(*args, **kwargs):
            raise AssertionError(f"torch.cuda.{name} was reached")

        return reached

    for name, item in list(vars(torch.cuda).items()):
        is_call = isinstance(item, types.FunctionType) or name in ("Stream", "Event", "device")
        if is_call and not name.startswith("_") and name not in _HARMLESS:
            setattr(torch.cuda, name, type(name, (), {"__new__": trap(name)}) if isinstance(item, type) else trap(name))


def _counted(operator, kernel):
    def run(*arguments):
        KERNEL_CALLS[operator] += 1
        return kernel.run(*arguments)

    return kernel._replace(run=run)


class _Double:
    backend = "gloo"
    torch_device = DEVICE
    api = _API

    def select(self, index):
        import mindrl.training.fsdp.engine  # noqa: F401  (what is imported may name torch.cuda's classes)

        super().select(index)
        _trap_cuda()
        if self.torch_device == DEVICE:
            PlacementGuard().__enter__()

    def choose_gemm(self, *arguments):
        KERNEL_CALLS.clear()  # the self-test is over
        return "default"

    def gemm_rate(self, dtype):
        return 1e9  # emulated products would take long

    def capture(self, function):
        replay = super().capture(function)
        return lambda: KERNEL_CALLS.update(["replay"]) or replay()

    def all_kernels(self):
        return {operator: _counted(operator, kernel) for operator, kernel in super().all_kernels().items()}


def _communicator(group):
    torch_npu_double.COMMUNICATORS[group.group_name] = group
    return group.group_name


class DoubleNpu(_Double, NpuDevice):
    def all_kernels(self):
        module = sys.modules.setdefault("torch_npu", types.ModuleType("torch_npu"))
        for name, operator in torch_npu_double.OPERATORS.items():
            vars(module).setdefault(name, operator)
        from patches.operators import npu_kernels

        npu_kernels._communicator = _communicator
        return super().all_kernels()


class LenientNpu(DoubleNpu):
    """Every kernel takes fp32 and tiny sizes."""

    def all_kernels(self):
        torch_npu_double.lenient = True
        return {name: kernel._replace(limits=lambda *args: ()) for name, kernel in super().all_kernels().items()}


class HostNpu(LenientNpu):
    """For FSDP2, which makes its tensors on its mesh's device, and so cannot be watched."""

    torch_device = torch.device("cpu")


class BrokenNpu(DoubleNpu):
    """Its SwiGLU has the right value, and half the gradient."""

    def all_kernels(self):
        kernels = super().all_kernels()
        right = kernels["swiglu"].run
        return {**kernels, "swiglu": Kernel("npu_swiglu", lambda x: right((x + x.detach()) / 2), lambda x: ())}


class StaleGraphNpu(LenientNpu):
    def capture(self, function):
        return lambda: torch.zeros(1, device=DEVICE)


def _flash_forward(q, k, v, query_bounds, key_bounds, max_q, max_k, dropout, causal, debug, *, scale):
    assert q.dtype == k.dtype == v.dtype and q.dtype in torch_npu_double.HALF and k.shape == v.shape and not dropout
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0 and q.stride(2) == k.stride(2) == v.stride(2) == 1
    for bounds, tensor, longest in ((query_bounds, q, max_q), (key_bounds, k, max_k)):
        assert bounds.dtype == torch.int32 and bounds[[0, -1]].tolist() == [0, len(tensor)]
        assert bounds.diff().max() == longest
    ends = query_bounds.tolist()[1:], key_bounds.tolist()[1:]
    return torch_npu_double.attend_by_sequence(q, k, v, *ends, scale, causal), *(q.new_empty(0) for _ in range(4))


def _flash_backward(grad, q, k, v, out, lse, query_bounds, key_bounds, max_q, max_k, dropout, causal, *rng, scale, **_):
    # By hand, since autograd is off below the dispatcher.
    repeats, grads = q.shape[1] // k.shape[1], []
    cuts = query_bounds.tolist()[1:-1], key_bounds.tolist()[1:-1]
    by_query = (tensor.float().tensor_split(cuts[0]) for tensor in (grad, q))
    by_key = (tensor.float().repeat_interleave(repeats, 1).tensor_split(cuts[1]) for tensor in (k, v))
    for g, a, b, c in zip(*by_query, *by_key, strict=True):
        scores = torch.einsum("qhd,khd->hqk", a, b) * scale
        p = scores.masked_fill(torch.ones_like(scores).triu(1 + len(b) - len(a)) > 0, -torch.inf).softmax(-1)
        dp = torch.einsum("qhd,khd->hqk", g, c)
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        by_head = torch.einsum("hqk,qhd->khd", ds, a), torch.einsum("hqk,qhd->khd", p, g)
        grads.append([torch.einsum("hqk,khd->qhd", ds, b), *(t.unflatten(1, (-1, repeats)).sum(2) for t in by_head)])
    return tuple(torch.cat(parts).to(q.dtype) for parts in zip(*grads, strict=True))


def _mm(left, right, out_dtype):
    assert left.dtype == right.dtype and left.dtype in torch_npu_double.HALF and out_dtype == torch.float32
    return left.float() @ right.float()


class DoubleCuda(_Double, CudaDevice):
    """Triton's interpreter, and CPU implementations behind torch's own schemas and autograd formulas."""

    name = "cuda_double"
    lacks = frozenset({"average", "uneven_all_gather"})  # gloo's

    def select(self, index):
        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("_flash_attention_forward", _flash_forward, "CPU")
        self.library.impl("_flash_attention_backward", _flash_backward, "CPU")
        self.library.impl("mm.dtype", _mm, "CPU")
        super().select(index)


def kernel_calls(worker):
    return KERNEL_CALLS


class _WrongInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.sum())
    backward = staticmethod(lambda ctx, grad: grad.expand(2) * torch.ones(2))


def mistakes_noticed(worker):
    on_device, messages = torch.ones(2, device=worker.device.torch_device), []
    for mistake in (
        lambda: on_device + torch.arange(2),
        lambda: _WrongInBackward.apply(on_device.clone().requires_grad_()).backward(),
        on_device.numpy,
        lambda: torch.distributed.all_reduce(on_device.cpu()),
        lambda: torch.cuda.synchronize(),
    ):
        try:
            mistake()
        except AssertionError as error:
            messages.append(str(error))
    return messages


def determinism(worker):
    return os.environ["HCCL_DETERMINISTIC"], torch.are_deterministic_algorithms_enabled()


def spoil_broadcast_on_rank_1(worker):
    right = torch.distributed.broadcast
    if torch.distributed.get_rank() == 1:
        torch.distributed.broadcast = lambda tensor, **options: right(tensor, **options) or tensor.zero_()


def install_as_plugins(folder):
    """A distribution that offers the doubles by entry point."""
    info = folder / "doubles-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: doubles\nVersion: 1.0\n")
    classes = {
        "npu": "DoubleNpu",
        "lenient": "LenientNpu",
        "host": "HostNpu",
        "broken": "BrokenNpu",
        "stale": "StaleGraphNpu",
        "cuda_double": "DoubleCuda",
    }
    lines = [f"{name} = {__name__}:{target}" for name, target in classes.items()]
    lines += ["missing = no_such_module:Device", "other = json:JSONDecoder"]
    (info / "entry_points.txt").write_text("\n".join(["[mindrl.devices]", *lines]))
    # Ray asks CANN what kind of NPU a node has.
    (folder / "acl.py").write_text("def get_soc_name():\n    return 'double'\n")
    return folder
