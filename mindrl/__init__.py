"""RL post-training of language models on Megatron-Core. Importing this package does not import torch."""

from mindrl.api import add_stages_to_megatron, evaluate, gather, plan, prepare, rehearse, report, train
from mindrl.environments.interface import Environment, Feedback, tool_calls
from mindrl.errors import InputError, RunError, Stopped

__version__ = "0.1.0"
__all__ = [
    "Environment",
    "Feedback",
    "InputError",
    "RunError",
    "Stopped",
    "add_stages_to_megatron",
    "evaluate",
    "gather",
    "plan",
    "prepare",
    "rehearse",
    "report",
    "tool_calls",
    "train",
]
