import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_convert import Layout
from checkpoint_convert.dialect import Dialect
from checkpoint_convert.model_config import read_model_config
from checkpoint_convert.regions import area
from checkpoint_convert.shards import stage_shards
from mindrl import RunError
from mindrl.protocol.weight_sync import bytes_per_element
from mindrl.rollout.sync_plan import plan_sync


def offers(model, layout):
    shards = [stage_shards(model, layout, rank, 0, Dialect()) for rank in layout.ranks()]
    return [[(block.name, block.region) for shard in own for block in shard.blocks] for own in shards]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(["llama", "qwen2", "deepseek_v3"]), *[st.sampled_from([1, 2])] * 3, st.integers(1, 40000))
def test_every_element_is_sent_once_in_bounded_buckets(tiny, family, tp, pp, ep, limit):
    model = read_model_config(tiny(family))
    plan = plan_sync(model, offers(model, Layout(tp=tp, pp=pp, ep=ep if model.shape.experts else 1)), "bfloat16", limit)
    assert sorted(name for bucket in plan for name in bucket.tensors) == sorted(model.tensor_shapes)
    for bucket in plan:
        parts = [part for _, own in bucket.senders.values() for part in own]
        ends = [part.offset + area(part.region) * bytes_per_element(bucket.tensors[part.name][1]) for part in parts]
        assert all(
            end <= later for end, later in zip(ends, [*(part.offset for part in parts[1:]), bucket.size], strict=True)
        )
        assert sum(area(part.region) for part in parts) == sum(math.prod(shape) for shape, _ in bucket.tensors.values())
        is_fused = len({name.rsplit(".", 2)[0] for name in bucket.tensors}) == 1 and len(bucket.tensors) <= 6
        assert bucket.size <= limit + 16 * len(parts) or is_fused
        assert all(
            (dtype == "float32") == name.endswith("correction_bias") for name, (_, dtype) in bucket.tensors.items()
        )
        assert sum("q_a_proj" in name for name in bucket.tensors) == sum("kv_a_proj" in name for name in bucket.tensors)


def test_a_missing_shard_is_named(tiny):
    model = read_model_config(tiny())
    with pytest.raises(RunError, match=r"do not hold model\.embed_tokens\.weight exactly once"):
        plan_sync(model, offers(model, Layout(tp=2))[:1], "float32", 2**20)
