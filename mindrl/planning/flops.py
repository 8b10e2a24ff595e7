"""Counting a model's parameters and the FLOPs of its passes."""

import math
from typing import NamedTuple

from checkpoint_convert.model_config import ModelConfig


class Work(NamedTuple):
    """What went through a model. A pass that also goes backward counts three times; recomputing does not count."""

    tokens: int = 0
    # Pairs of a query and a key that it attends to.
    attended_pairs: int = 0
    # Positions that reach the output layer.
    head_rows: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        """The sum of this work and `times` the other."""
        return Work(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))


def parameter_count(model: ModelConfig) -> int:
    """The number of elements in all of a model's tensors, with every expert."""
    return sum(map(math.prod, model.tensor_shapes.values()))


def flops_per_unit(model: ModelConfig) -> Work:
    """The forward FLOPs of one token, one attended pair and one row of the head, in the fields of a `Work`."""
    shape = model.shape
    # The weights that one token is multiplied by.
    active = 0
    if linears := getattr(model, "linears", None):  # a model with no family lists its linear layers
        for name in linears:
            used = shape.experts.per_token / shape.experts.count if shape.experts and ".experts." in name else 1
            active += round(used * math.prod(model.tensor_shapes[name]))
    else:
        for layer in range(shape.layers):
            for weight in model.family.layer_weights(shape, layer):
                used = shape.experts.per_token if shape.experts and weight.per_expert else 1
                active += used * sum(len(part.rows) * part.shape[1] for part in weight.parts if len(part.shape) == 2)
    value_size = shape.latent.value_size if shape.latent else shape.head_size
    outputs = 1 if shape.scalar_head else shape.vocab_size
    return Work(
        tokens=2 * active,
        attended_pairs=2 * shape.layers * shape.heads * (shape.head_size + value_size),
        head_rows=2 * shape.hidden_size * outputs,
    )


def flops(work: Work, per_unit: Work) -> int:
    """The FLOPs of `work`, at the costs that `flops_per_unit` gave for its model."""
    return sum(count * cost for count, cost in zip(work, per_unit, strict=True))
