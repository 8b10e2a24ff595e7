"""The arithmetic of a model's passes."""

import math
from typing import NamedTuple

from checkpoint_convert.model_config import ModelConfig


class Work(NamedTuple):
    """What went through a model. A pass that also goes backward counts three times; recomputing does not count."""

    tokens: int = 0
    attended_pairs: int = 0
    head_rows: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))


def parameter_count(model: ModelConfig) -> int:
    return sum(map(math.prod, model.tensor_shapes.values()))


def flops_per_unit(model: ModelConfig) -> Work:
    """The operations that one token, one attended pair and one row of the head cost."""
    shape, active = model.shape, 0
    for name in (linears := getattr(model, "linears", None)) or ():
        used = shape.experts.per_token / shape.experts.count if shape.experts and ".experts." in name else 1
        active += round(used * math.prod(model.tensor_shapes[name]))
    for layer in range(0 if linears else shape.layers):
        for weight in model.family.layer_weights(shape, layer):
            used = shape.experts.per_token if shape.experts and weight.per_expert else 1
            active += used * sum(len(part.rows) * part.shape[1] for part in weight.parts if len(part.shape) == 2)
    value_size = shape.latent.value_size if shape.latent else shape.head_size
    outputs = 1 if shape.scalar_head else shape.vocab_size
    return Work(
        2 * active, 2 * shape.layers * shape.heads * (shape.head_size + value_size), 2 * shape.hidden_size * outputs
    )


def flops(work: Work, per_unit: Work) -> int:
    return sum(count * cost for count, cost in zip(work, per_unit, strict=True))
