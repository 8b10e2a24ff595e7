"""Which rank sends which part of which tensor, in which bucket. The driver works it out once."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region, area, full
from mindrl.errors import RunError
from mindrl.protocol.weight_sync import BucketPlan, Part, aligned, bytes_per_element

# Tensors that an engine fuses travel together: SGLang needs that of the first pair, and vLLM would hold a bucket back.
_FUSED = (r"q_a_proj|kv_a_proj_with_mqa", r"\b[qkv]_proj\.(weight|bias)", r"gate_proj|up_proj|\bw[13]\b")


def _merged(regions: list[Region]) -> list[Region]:
    """One region, where they fill one: a rank's heads are many blocks of its fused tensor."""
    axes = zip(*regions, strict=True)
    around = tuple(range(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes)
    return [around] if area(around) == sum(map(area, regions)) else regions


def _owners(offers: Sequence[Sequence[tuple[str, Region]]]) -> dict[str, dict[int, list[Region]]]:
    """The first rank that has a block sends it."""
    seen = set()
    owners: dict[str, dict[int, list[Region]]] = defaultdict(lambda: defaultdict(list))
    for rank, blocks in enumerate(offers):
        for name, region in blocks:
            if (name, region) not in seen:
                seen.add((name, region))
                owners[name][rank].append(region)
    return owners


def _buckets(model: ModelConfig, dtype: str, limit: int) -> list[BucketPlan]:
    units: dict[str, dict[str, tuple[tuple[int, ...], str]]] = defaultdict(dict)
    for name, shape in model.tensor_shapes.items():
        unit = next((re.sub(one, f"<{index}>", name) for index, one in enumerate(_FUSED) if re.search(one, name)), name)
        units[unit][name] = shape, "float32" if name in model.fp32_tensors else dtype
    buckets: list[BucketPlan] = []
    held = 0
    for tensors in units.values():
        size = sum(math.prod(shape) * bytes_per_element(kind) for shape, kind in tensors.values())
        if not buckets or held + size > limit:
            buckets.append(BucketPlan({}))
            held = 0
        buckets[-1].tensors.update(tensors)
        held += size
    return buckets


def plan_sync(
    model: ModelConfig, offers: Sequence[Sequence[tuple[str, Region]]], dtype: str, limit: int
) -> list[BucketPlan]:
    """`offers` are the blocks that each rank holds. A fused layer above `limit` bytes is a bucket of its own."""
    owners, buckets = _owners(offers), _buckets(model, dtype, limit)
    for bucket in buckets:
        by_sender: dict[int, list[tuple[str, Region]]] = defaultdict(list)
        for name, (shape, _) in bucket.tensors.items():
            if sum(area(region) for regions in owners[name].values() for region in regions) != area(full(shape)):
                raise RunError(f"the actor's ranks do not hold {name} exactly once")
            for rank, regions in owners[name].items():
                by_sender[rank] += [(name, region) for region in _merged(regions)]
        for rank, blocks in sorted(by_sender.items()):
            start, parts = bucket.size, []
            for name, region in blocks:
                parts.append(Part(name, region, bucket.size))
                bucket.size += aligned(area(region) * bytes_per_element(bucket.tensors[name][1]))
            bucket.senders[rank] = slice(start, bucket.size), parts
    return buckets
