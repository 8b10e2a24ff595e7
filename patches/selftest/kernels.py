"""Each kernel against its operator's reference in fp32, forward and backward."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from patches.devices.device import Device
from patches.operators import reference
from patches.operators.angles import Angles
from patches.operators.kernel import SWITCH_OF, Kernel
from patches.selftest.cases import Cases
from patches.selftest.finding import Finding, failure

# Relative to a result's largest entry: a few roundings of the type, and far below what a wrong formula gives.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Backward passes are made of these, so they have none of their own.
_OUTSIDE_AUTOGRAD = ("wide_linear", "softmax_statistics", "logit_gradients", "gather_matmul", "matmul_scatter")


def _is_real(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _in_fp32(item: Any) -> Any:
    if isinstance(item, Angles):
        return Angles(item.radians, item.amplitude, torch.float32)
    return item.float() if _is_real(item) else item


def _results(function: Callable[..., Any], arguments: list[Any], backward: bool) -> list[list[Tensor]]:
    """Its outputs; and, with `backward`, the gradients of its arguments."""
    own = [item.detach().clone().requires_grad_(backward) if _is_real(item) else item for item in arguments]
    returned = function(*own)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    if not backward:
        return [outputs]
    # Values that every type holds exactly, and that differ along every axis.
    steps = torch.arange(outputs[0].numel(), device=outputs[0].device, dtype=torch.int32) % 251 - 125
    weights = steps.to(outputs[0].dtype).view(outputs[0].shape) / 128
    return [outputs, list(torch.autograd.grad(outputs[0], [item for item in own if _is_real(item)], weights))]


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    errors = [0.0]
    for tensor, wanted in zip(found, expected, strict=True):
        if tensor.shape != wanted.shape or not (_is_real(wanted) or torch.equal(tensor, wanted)):
            return float("inf")
        difference = (tensor.detach().float() - wanted.detach().float()).abs().nan_to_num(torch.inf).max()
        errors.append(float(difference / wanted.detach().abs().max()))
    return max(errors)


def _seconds(work: Callable[[], Any], device: Device) -> float:
    times = []
    for _ in range(5):
        device.api.synchronize()
        start = time.perf_counter()
        work()
        device.api.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _check(operator: str, kernel: Kernel, device: Device, sizes: list[Cases]) -> Finding:
    portable, backward, errors = getattr(reference, operator), operator not in _OUTSIDE_AUTOGRAD, [0.0, 0.0]
    for cases in sizes:
        arguments = getattr(cases, operator)()
        if need := kernel.obstacle(*arguments):
            return Finding(kernel.name, "skipped", f"it needs {need}")
        expected = _results(portable, [_in_fp32(item) for item in arguments], backward)
        for index, found in enumerate(_results(kernel.run, arguments, backward)):
            errors[index] = max(errors[index], _error(found, expected[index]))
    detail = f"error {errors[0]:.1e} forward" + f", {errors[1]:.1e} backward" * backward
    tolerance = _TOLERANCES[torch.float32 if operator == "wide_linear" else arguments[0].dtype]
    if max(errors) > tolerance:
        return Finding(kernel.name, "FAIL", f"{detail}, where {tolerance:.0e} is allowed")
    if len(sizes) > 1:
        slow, fast = (_seconds(lambda f=f: _results(f, arguments, backward), device) for f in (portable, kernel.run))  # type: ignore[misc]
        detail += f"; {slow / fast:.1f}x the speed of the portable operator"
    return Finding(kernel.name, "ok", detail)


def check_kernels(
    device: Device, dtype: torch.dtype, group: dist.ProcessGroup | None, timed: bool
) -> Iterator[Finding]:
    """The kernels that are switched on. All ranks of `group` call this together."""
    for operator, kernel in device.kernels.items():
        if SWITCH_OF[operator] == "use_mc2" and group is None:
            yield Finding(kernel.name, "skipped", "it needs several ranks")
            continue
        sizes = [Cases(device.torch_device, dtype, large, group) for large in (False, True)[: 1 + timed]]
        try:
            found = _check(operator, kernel, device, sizes)
        except Exception as error:
            found = failure(kernel.name, error)
        way_out = f"; kernels.{SWITCH_OF[operator]}=false takes the portable operator"
        yield (
            found._replace(detail=found.detail + way_out) if found.status == "FAIL" and device.name != "cpu" else found
        )
