"""Compiles every Triton kernel for a real GPU, as a real layer launches it. It needs its own process."""

import importlib
import pkgutil
import re
import sys
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import patches.operators.triton as package
from patches import Device
from patches.operators.triton_kernels import triton_kernels
from patches.selftest.cases import VARIANTS, Cases

_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
# What sm_86 and sm_89 allow a block, and what sm_90 does.
_SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
compiled = set()


def _compile(kernel, capability, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    signature, constants, hints = {}, {}, {}
    for place, (name, value) in enumerate(kernel.signature.bind(*args, **kwargs).arguments.items()):
        if name.isupper() or value is None:
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = (
                _POINTERS[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
            )
            # As at a real launch. Without it, loads are neither vectorised nor pipelined through shared memory.
            if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0 and signature[name] != "fp32":
                hints[place,] = [["tt.divisibility", 16]]
    built = triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32), options)
    assert built.asm["cubin"] and f"sm_{capability}" in built.asm["ptx"]
    assert built.metadata.shared <= _SHARED_MEMORY[capability], (kernel, built.metadata.shared)
    # Every offset is a product, so none may be taken in 32 bits.
    assert not re.search(r"arith\.muli.*i32", built.asm["ttir"]), kernel
    compiled.add(kernel)


class _Host(Device):
    torch_device = torch.device("cpu")


def compile_all(capability):
    triton.JITFunction.run = partialmethod(_compile, capability)
    cases = Cases(_Host(), torch.bfloat16, large=True, group=None)
    for operator, kernel in triton_kernels().items():
        for case in (operator, *VARIANTS.get(operator, ())):
            arguments = getattr(cases, case)()
            has_backward = operator in (
                "rms_norm",
                "swiglu",
                "geglu",
                "clamped_swiglu",
                "sigmoid_gate",
                "rotate",
                "permute",
                "tree_conv",
            )
            output = kernel.run(arguments[0].requires_grad_(has_backward), *arguments[1:])
            if has_backward:
                (output[0] if operator == "permute" else output).sum().backward()
    # The branches for a model without QK-norm, and for a draw without filters.
    qkv, _, _, *others = cases.rotate_and_cache()
    triton_kernels()["rotate_and_cache"].run(qkv, None, None, *others)
    triton_kernels()["draw_tokens"].run(*cases.draw_tokens()[:3], None)

    modules = [
        importlib.import_module(f"{package.__name__}.{one.name}") for one in pkgutil.iter_modules(package.__path__)
    ]
    functions = {item for module in modules for item in vars(module).values() if isinstance(item, triton.JITFunction)}
    helpers = {one for one in functions if one.signature.return_annotation is not None}
    assert compiled == functions - helpers, functions - helpers - compiled
    print(f"{len(compiled)} kernels")


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
