"""Our attention, in the form that transformers lets a model be given."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from mindrl.models.stream import Stream

NAME = "mindrl"


@dataclass
class Current:
    """The micro-batch in hand. Not every model passes keyword arguments down to its attention."""

    stream: Stream | None = None
    # What the layers have asked for, for the trial that decides whether a model can be packed.
    layers: set[int] = field(default_factory=set)
    windows: set[int] = field(default_factory=set)
    unusual: set[str] = field(default_factory=set)


CURRENT = Current()


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend as the current stream says, whatever the mask.

    The query, key and value are [1, heads, tokens, head size], and the output is [1, tokens, heads, head size].
    """
    stream = CURRENT.stream
    assert stream
    CURRENT.layers.add(id(module))
    if options.get("sliding_window"):
        CURRENT.windows.add(options["sliding_window"])
    CURRENT.unusual |= {name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None}
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    stream.scale = query.shape[2] ** -0.5 if scaling is None else scaling
    return stream.attend(id(module), query, key, value)[None], None


AttentionInterface.register(NAME, _attend)
