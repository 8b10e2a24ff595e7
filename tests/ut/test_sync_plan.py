"""The routes and the schedule of weight sync, counted with no tensors."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mindrl
from checkpoint_convert.model_config import read_model_config
from checkpoint_convert.regions import area, full, within
from mindrl import RunError
from mindrl.cli import main
from mindrl.config.loading import find_recipe, load_recipe
from mindrl.config.schema import Parallel, RoleConfig, Rollout
from mindrl.planning.shapes import Shapes
from mindrl.planning.sync_blocks import engine_blocks, trainer_blocks
from mindrl.planning.sync_routes import route_sync
from mindrl.planning.sync_traffic import planned_routes
from mindrl.roles import Role
from mindrl.rollout.sync_plan import plan_sync

LARGEST = "grpo-math-deepseek-v3-671b-10k-16n16g-megatrontp4pp8ep32"
QWEN_MOE = "grpo-math-qwen3-30b-a3b-10k-2n8g-megatrontp2ep8"
TRAINERS = [
    RoleConfig(),
    RoleConfig(backend="fsdp2"),
    RoleConfig(backend="fsdp2", parallel=Parallel(ep=2)),
    *(
        RoleConfig(parallel=Parallel(**sizes))
        for sizes in ({"tp": 4}, {"tp": 2, "pp": 2}, {"pp": 2, "vpp": 2, "ep": 2}, {"tp": 2, "ep": 2, "etp": 2})
    ),
]
ENGINES = [
    Rollout(engine="sglang", urls=["http://127.0.0.1:1"]),
    Rollout(engine="sglang", parallel=Parallel(tp=4, ep=2)),
    *(Rollout(engine="vllm", parallel=Parallel(**sizes)) for sizes in ({}, {"tp": 2, "pp": 2}, {"tp": 2, "ep": 4})),
]


def pieces_of(by_peer):
    return [piece for pieces in by_peer.values() for piece in pieces]


def size_of(by_peer):
    return sum(piece.size for piece in pieces_of(by_peer))


def masks(model, regions):
    """For each element of each tensor, how many of the (name, region) pairs cover it."""
    counts = {name: np.zeros(shape, np.int8) for name, shape in model.tensor_shapes.items()}
    for name, region, *_ in regions:
        counts[name][within(region, full(counts[name].shape))] += 1
    return counts


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["llama", "qwen2", "deepseek_v3"]),
    st.sampled_from(TRAINERS),
    st.sampled_from(TRAINERS + ENGINES * 2),
    st.booleans(),
    st.integers(1, 60000),
)
def test_each_wanted_element_comes_once_from_a_holder_in_bounded_rounds(tiny, family, actor, sampler, colocated, limit):
    model = read_model_config(tiny(family))
    assume(not actor.parallel.layout.problems(model.shape) and not sampler.parallel.layout.problems(model.shape))
    is_engine = isinstance(sampler, Rollout)
    colocated &= is_engine
    offers = trainer_blocks(model, actor, 4)
    wants = engine_blocks(model, sampler, 4) if is_engine else trainer_blocks(model, sampler, 4)
    team = sampler.parallel.tp if is_engine else 1
    routes = route_sync(model, offers, wants, is_colocated=colocated, width=2, bucket=limit)
    plans = plan_sync(routes, model.tensor_shapes, limit, team)
    held = [masks(model, blocks) for blocks in offers]
    largest = 2 * max(map(math.prod, model.tensor_shapes.values()))
    assert routes.chunk <= max(limit // 4, largest // 16) + 16

    for number, plan in enumerate(plans):
        assert len(plan.rounds) == len(plans[0].rounds)
        for index, own in enumerate(plan.rounds):
            assert max(size_of(own.sends), size_of(own.receives)) <= routes.chunk and number not in own.sends
            for peer, pieces in own.sends.items():
                assert plans[peer].rounds[index].receives[number] == pieces
                assert all(
                    held[number][name][within(part, full(model.tensor_shapes[name]))].all() for name, part, _ in pieces
                )
    assert routes.sent == [sum(size_of(one.sends) for one in plan.rounds) for plan in plans[:4]]
    assert routes.received == [sum(size_of(one.receives) for one in plan.rounds) for plan in plans[-4:]]
    assert sum(routes.sent) == sum(routes.received)

    for receiver, plan in enumerate(plans[-4:]):
        travelled = masks(model, [piece for one in plan.rounds for piece in pieces_of(one.receives)])
        local = masks(model, pieces_of(plan.local))
        for name, wanted in masks(model, wants[receiver]).items():
            is_here = (held[receiver][name] > 0) & colocated
            assert (local[name] == ((wanted > 0) & is_here)).all()
            assert (travelled[name] == ((wanted > 0) & ~is_here)).all()

        bucket_of = {name: index for index, bucket in enumerate(plan.buckets) for name in bucket}
        complete = [0, *(one.complete for one in plan.rounds)]
        assert complete[-1] == len(plan.buckets)
        assert complete[1:] == [one.complete for one in plans[-4:][receiver // team * team].rounds]
        for before, own in zip(complete, plan.rounds, strict=False):
            assert all(before <= bucket_of[piece.name] <= own.complete for piece in pieces_of(own.receives))
        for bucket in plan.buckets if is_engine else ():
            is_fused = len({name.rsplit(".", 2)[0] for name in bucket}) == 1 and len(bucket) <= 6
            assert 2 * sum(map(math.prod, bucket.values())) <= limit or is_fused
            assert sum("q_a_proj" in name for name in bucket) == sum("kv_a_proj" in name for name in bucket)


def test_a_missing_shard_is_named(tiny):
    model = read_model_config(tiny())
    offers = trainer_blocks(model, RoleConfig(parallel=Parallel(tp=2)), 2)[:1]
    with pytest.raises(RunError, match=r"do not hold model\.embed_tokens\.weight exactly once"):
        route_sync(model, offers, trainer_blocks(model, RoleConfig(), 1), is_colocated=False, width=4, bucket=2**20)


@pytest.mark.parametrize(
    ("name", "kept", "most"),
    [
        # MoE layers x a rank's experts x matrices x hidden size x expert width x bytes
        (LARGEST, 58 * 4 * 3 * 7168 * 2048 * 2, 60e9),
        (QWEN_MOE, 48 * 32 * 3 * 2048 * 768 * 2, 18e9),
    ],
)
def test_in_the_librarys_moe_recipes_a_ranks_traffic_follows_its_own_shard(name, kept, most):
    recipe = load_recipe(find_recipe(name), {})
    model = Shapes(recipe, [Role.ACTOR]).models[Role.ACTOR]
    routes = planned_routes(recipe, model, recipe.cluster.devices, width=2)
    plans = plan_sync(routes, model.tensor_shapes, 256 * 2**20, recipe.rollout.parallel.tp)
    assert len(plans) == recipe.cluster.devices

    sent, received = [0] * len(plans), []
    for plan in plans:
        by_kind = Counter()
        for own in plan.rounds:
            for sender, pieces in own.receives.items():
                for piece in pieces:
                    by_kind[".experts." in piece.name] += piece.size
                    sent[sender] += piece.size
        here = sum(2 * area(piece.region) for piece in pieces_of(plan.local) if ".experts." in piece.name)
        assert kept <= by_kind[True] + here <= 1.2 * kept
        received.append(by_kind.total())
    assert max(received) < most and max(sent) <= 2 * np.mean(sent)
    # Even if every round took as long as a full chunk does, the busiest link would work half of the time.
    assert len(plans[0].rounds) * routes.chunk < 2 * max(*sent, *received)
    assert len(pickle.dumps(plans[-1])) < 2**20


def test_a_colocated_engine_gets_the_other_tp_shards_from_its_own_replica(tiny):
    model = read_model_config(tiny())
    offers = trainer_blocks(model, RoleConfig(parallel=Parallel(tp=4)), 16)
    wants = engine_blocks(model, Rollout(engine="vllm"), 16)
    routes = route_sync(model, offers, wants, is_colocated=True, width=2, bucket=2**20)
    assert [{rank // 4 for rank in senders.values()} for senders in routes.senders] == [{r // 4} for r in range(16)]


def test_sglang_gets_every_expert_when_an_option_may_move_them(tiny):
    model = read_model_config(tiny("qwen3_moe"))
    rollout = Rollout(engine="sglang", parallel=Parallel(tp=2, ep=2), engine_options={"enable_eplb": True})
    assert [len(blocks) for blocks in engine_blocks(model, rollout, 2)] == [len(model.tensor_shapes)] * 2


def test_the_plan_shows_each_ranks_bytes_and_warns_of_whole_experts(tiny, capsys):
    assert main(["plan", QWEN_MOE, "rollout.parallel.ep=2"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "a rank of the sampler receives" in text and "of which it keeps 1/2; set rollout.parallel.ep=4" in text
    assert "Checkpoint 366.3 GB" in text  # 30.52 billion trained weights, each in fp32 with two moments
    assert not any("whole experts" in warning for warning in mindrl.plan(QWEN_MOE)["warnings"])

    own_pool = {"model.path": tiny(), "cluster.devices": 3, "rollout.devices": 1, "actor.parallel.pp": 2}
    plan = mindrl.plan("quickstart", **own_pool, **{"model.dtype": "float32"})
    assert plan["sync"]["received"] == [4 * plan["parameters"]] == [sum(plan["sync"]["sent"])]
    assert mindrl.plan("quickstart", **{"model.path": tiny()})["sync"] is None
