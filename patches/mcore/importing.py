"""Imports Megatron-Core quietly, and keeps torch.compile off its functions."""

import importlib
import logging
import sys
import warnings
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch

from patches.errors import PatchError

_MODULES = (
    "models.gpt",
    "distributed",
    "optimizer",
    "pipeline_parallel",
    "transformer.moe.moe_layer",
    "transformer.moe.shared_experts",
    "transformer.torch_norm",
)


def without_compile(module: ModuleType) -> None:
    """Unwrap the functions of a module that was imported with torch.compile at work."""
    classes = [item for item in vars(module).values() if isinstance(item, type)]
    own_classes = [item for item in classes if item.__module__ == module.__name__]
    for owner in (module, *own_classes):
        for name, item in list(vars(owner).items()):
            is_static = isinstance(item, staticmethod)
            function = item.__func__ if is_static else item
            if isinstance(function, FunctionType) and hasattr(function, "get_compiler_config"):
                plain = vars(function)["_torchdynamo_orig_callable"]
                setattr(owner, name, staticmethod(plain) if is_static else plain)


def _as_it_is(function: Any = None, **options: Any) -> Any:
    """Stands in for `torch.compile`, as a decorator with or without options, and compiles nothing."""
    return function or _as_it_is


def import_megatron() -> None:
    """Import Megatron-Core without its warnings about optional packages, and without torch.compile.

    Its small fused functions are wrapped in torch.compile as they are defined, which would need a
    compiler at run time and would compile again for each length of the token stream.
    """
    logging.getLogger("megatron").setLevel(logging.ERROR)
    already_imported = [name for name in sys.modules if name.startswith("megatron.")]
    for name in already_imported:
        without_compile(sys.modules[name])
    with warnings.catch_warnings(), mock.patch.object(torch, "compile", _as_it_is):
        warnings.simplefilter("ignore")
        for module in _MODULES:
            try:
                importlib.import_module(f"megatron.core.{module}")
            except ModuleNotFoundError as error:
                if error.name != "triton":
                    raise
                raise PatchError("this Megatron-Core needs Triton; install triton, or megatron-core==0.16.1") from None
