"""Loss aggregation: how the losses of an update's tokens become one number, as in verl's `agg_loss`."""

from collections.abc import Sequence


def token_weights(lengths: Sequence[int], aggregation: str, horizon: int | None) -> list[float]:
    """For each sample of an update, the weight of each of its live tokens in the loss.

    `lengths` are the samples' counts of live tokens. `horizon` is the fixed length by which `seq-mean-token-sum-norm`
    divides. With the denominators folded in here, a micro-batch or a rank only ever adds up.
    """
    count = len(lengths)
    if not count:
        return []
    if aggregation == "token-mean":
        return [1 / max(sum(lengths), 1)] * count
    if aggregation == "seq-mean-token-mean":
        return [1 / (count * max(length, 1)) for length in lengths]
    if aggregation == "seq-mean-token-sum":
        return [1 / count] * count
    assert horizon is not None
    return [1 / (count * horizon)] * count
