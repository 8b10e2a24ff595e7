"""Checks of the Triton kernels that need a process of their own."""

import importlib
import inspect
import re
import sys

import torch

from patches import Angles
from patches.operators import reference

MODULES = [importlib.import_module(f"patches.operators.triton.{m}") for m in ("rms_norm", "swiglu", "rotary", "logits")]
_IN_FP32 = {"scales", "weight_grads", "cosines", "sines"}


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernels = [(m, item) for m in MODULES for item in vars(m).values() if isinstance(item, triton.JITFunction)]
    for module, kernel in kernels:
        signature = {}
        for name, parameter in inspect.signature(kernel.fn).parameters.items():
            pointer = "*fp32" if name in _IN_FP32 or module.__name__.endswith("logits") else "*bf16"
            signature[name] = (
                "constexpr" if name.isupper() else {int: "i32", float: "fp32"}.get(parameter.annotation, pointer)
            )
        constants = {name: 256 if name == "BLOCK" else 8 for name in signature if name.isupper()}
        for capability in (80, 90):
            built = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
            assert built.asm["cubin"] and f"sm_{capability}" in built.asm["ptx"]
            # Every offset is a product, so none may be taken in 32 bits.
            assert not re.search(r"arith\.muli.*i32", built.asm["ttir"]), kernel
    print(f"{len(kernels)} kernels")


def far_rows():
    """Rows 2^30 + 3 elements apart, so that the third lies past 2^31. Pages that are never touched cost nothing."""
    norm, swiglu, rotary, logits = MODULES
    stride, generator = 2**30 + 3, torch.Generator().manual_seed(0)

    def spread(dtype):
        rows = torch.empty(2 * stride + 16, dtype=dtype).as_strided((3, 16), (stride, 1))
        return rows.copy_(torch.randn(3, 16, generator=generator))

    angles, weight = Angles(torch.rand(3, 4, generator=generator), 1.0, torch.float16), torch.ones(16).half()
    for module, name, others in (
        (norm, "rms_norm", (weight, 1e-5)),
        (swiglu, "swiglu", ()),
        (rotary, "rotate", (angles,)),
    ):
        rows, grads = spread(torch.float16).requires_grad_(), spread(torch.float16)
        results = []
        for source, inputs in ((module, rows), (reference, rows.detach().contiguous().requires_grad_())):
            shaped = inputs.unflatten(1, (2, 8)) if name == "rotate" else inputs
            output = getattr(source, name)(shaped, *others)
            results.append(
                [output, *torch.autograd.grad(output, shaped, grads[:, : output[0].numel()].view(output.shape))]
            )
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    rows, by_row = spread(torch.float32), torch.ones(4, 3)
    torch.testing.assert_close(logits.softmax_statistics(rows, 1), reference.softmax_statistics(rows.contiguous(), 1))
    expected = reference.logit_gradients(rows.contiguous(), 1, *by_row)
    torch.testing.assert_close(logits.logit_gradients(rows, 1, *by_row), expected)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
