"""The description of a conversion's result."""

from dataclasses import dataclass, field
from typing import Literal

from checkpoint_convert.dialect import Dialect
from checkpoint_convert.layout import Layout


@dataclass(frozen=True)
class Target:
    """What a conversion writes: the format, and for Megatron's, the layout and the tensors' names."""

    format: Literal["hf", "mp_rank", "torch_dist"] = "mp_rank"
    layout: Layout = field(default_factory=Layout)
    dialect: Dialect = field(default_factory=lambda: Dialect(grouped_experts=False))
    # MindSpeed's `--moe-tp-extend-ep`, which changes the names of the rank folders and the stored arguments.
    tp_extends_ep: bool = False
    # The name of a torch dtype. None keeps each tensor's own.
    dtype: str | None = None
    # With the unused tensors that MindSpeed's reward model and critic want.
    for_mindspeed: bool = False
    # Transformer Engine's names: norms inside the layer that follows them, and with `numbered_experts`, `weightN`.
    fused_norms: bool = False
    numbered_experts: bool = False
