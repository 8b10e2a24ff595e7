import importlib
import logging
import os
import warnings
from unittest import mock

_MODULES = (
    "models.gpt",
    "distributed",
    "optimizer",
    "pipeline_parallel",
    "transformer.moe.moe_layer",
    "transformer.moe.shared_experts",
)


def import_megatron() -> None:
    """Import Megatron-Core without its warnings about optional packages, and without torch.compile.

    Its small fused functions are wrapped in torch.compile as they are defined, which would need a
    compiler at run time and would compile again for each length of the token stream.
    """
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        warnings.simplefilter("ignore")
        for module in _MODULES:
            importlib.import_module(f"megatron.core.{module}")
