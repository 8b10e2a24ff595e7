"""The table of Triton kernels. It can be read where Triton is not installed."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from patches.operators.kernel import Kernel, Limits


def _kernel(module: str, operator: str, holds_a_row: bool) -> Kernel:
    name = f"Triton's {operator}"
    if not importlib.util.find_spec("triton"):
        return Kernel(name, lambda *arguments: None, lambda *arguments: [(True, "Triton (pip install triton)")])
    from patches.operators.triton.launch import WIDEST_ROW

    def limits(first: Tensor, *others: Any) -> Limits:
        yield first.dtype not in (torch.float16, torch.bfloat16, torch.float32), "a type of 16 or 32 bits"
        yield holds_a_row and first.shape[-1] > WIDEST_ROW, f"rows of up to {WIDEST_ROW}"

    return Kernel(name, getattr(importlib.import_module(f"patches.operators.triton.{module}"), operator), limits)


def triton_kernels() -> dict[str, Kernel]:
    return {
        "rms_norm": _kernel("rms_norm", "rms_norm", holds_a_row=True),
        "swiglu": _kernel("swiglu", "swiglu", holds_a_row=False),
        "rotate": _kernel("rotary", "rotate", holds_a_row=True),
        "softmax_statistics": _kernel("logits", "softmax_statistics", holds_a_row=True),
        "logit_gradients": _kernel("logits", "logit_gradients", holds_a_row=True),
    }
