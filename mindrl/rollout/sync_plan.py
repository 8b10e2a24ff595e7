"""The plan of a weight sync: which rank sends which part of which tensor, in which bucket."""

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
    """Join regions into one if they fill a rectangle, as the many blocks of a rank's attention heads do."""
    axes = zip(*regions, strict=True)
    around = tuple(range(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes)
    return [around] if area(around) == sum(map(area, regions)) else regions


def _owners(offers: Sequence[Sequence[tuple[str, Region]]]) -> dict[str, dict[int, list[Region]]]:
    """The regions that each rank sends, by tensor name and then by rank. The first rank that has a block sends it."""
    seen = set()
    owners: dict[str, dict[int, list[Region]]] = defaultdict(lambda: defaultdict(list))
    for rank, blocks in enumerate(offers):
        for name, region in blocks:
            if (name, region) not in seen:
                seen.add((name, region))
                owners[name][rank].append(region)
    return owners


def _fused_name(name: str) -> str:
    """A key that is the same for all the tensors that an engine fuses into one."""
    for index, pattern in enumerate(_FUSED):
        if re.search(pattern, name):
            return re.sub(pattern, f"<{index}>", name)
    return name


def _buckets(model: ModelConfig, dtype: str, limit: int) -> list[BucketPlan]:
    """The model's tensors, in order, in buckets of up to `limit` bytes. They have no senders yet."""
    units: dict[str, dict[str, tuple[tuple[int, ...], str]]] = defaultdict(dict)
    for name, shape in model.tensor_shapes.items():
        tensor_dtype = "float32" if name in model.fp32_tensors else dtype
        units[_fused_name(name)][name] = (shape, tensor_dtype)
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
    """Cut a model's Hugging Face tensors into buckets of up to `limit` bytes, and give each part a sender.

    `offers[rank]` lists the (tensor name, region) blocks that a rank of the actor holds. A fused layer above the limit
    is a bucket of its own. In a bucket's buffer, the parts of one sender are contiguous.
    """
    owners = _owners(offers)
    buckets = _buckets(model, dtype, limit)
    for bucket in buckets:
        by_sender: dict[int, list[tuple[str, Region]]] = defaultdict(list)
        for name, (shape, _) in bucket.tensors.items():
            covered = sum(area(region) for regions in owners[name].values() for region in regions)
            if covered != area(full(shape)):
                raise RunError(f"the actor's ranks do not hold {name} exactly once")
            for rank, regions in owners[name].items():
                by_sender[rank] += [(name, region) for region in _merged(regions)]
        for rank, blocks in sorted(by_sender.items()):
            start = bucket.size
            parts = []
            for name, region in blocks:
                parts.append(Part(name, region, bucket.size))
                _, tensor_dtype = bucket.tensors[name]
                bucket.size += aligned(area(region) * bytes_per_element(tensor_dtype))
            bucket.senders[rank] = slice(start, bucket.size), parts
    return buckets
