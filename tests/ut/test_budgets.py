"""What the accelerators' code paths may cost, counted on their doubles. docs/performance.md gives the figures."""

from contextlib import closing

import pytest

from mindrl.config.schema import Parallel, RoleConfig
from patches import Switches
from tests.support import budgets
from tests.support.device_doubles import DoubleCuda, DoubleNpu
from tests.support.forked_cluster import ForkedGroup

pytest.importorskip("triton")
# Triton's interpreter gets bfloat16 wrong.
DTYPES = {DoubleCuda: "float16", DoubleNpu: "bfloat16"}


@pytest.fixture(params=DTYPES, scope="module")
def double(request):
    """(its class, a rank on it)"""
    with closing(ForkedGroup(1, Parallel(), request.param())) as rank:
        yield request.param, rank


def test_launches_of_a_layer_in_a_decoding_pass(double):
    kind, rank = double
    (one, _), (three, waits) = (rank.run(budgets.launches_of_a_pass, DTYPES[kind], layers)[0] for layers in (1, 3))
    a_layer = (three - one).total() / 2
    print(kind.__name__, a_layer, "a layer, and", one.total() - a_layer, "more:", three - one)
    assert 8 < a_layer <= {DoubleCuda: 12, DoubleNpu: 14}[kind] and not waits


_EXPERTS = {"num_local_experts": 2, "n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
_GLM = {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 0}
_GLM |= {"num_attention_heads": 96, "num_key_value_heads": 8}  # as published: too wide for one row of `npu_mrope`
_GEMMA = {"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 48}
_QWEN2_MOE = {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32}
_GPT_OSS = {"model_type": "gpt_oss", "sliding_window": 48, **_EXPERTS}
# Where experts are counted apart, the budget is less by a dense MLP's two matmuls and its activation.
_MLP = 3
# (config, the type of every layer, launches that are allowed beyond Qwen3's)
ATTENTION_LAYERS = {
    "qwen3_5": ({"model_type": "qwen3_5_text", "head_dim": 256}, "full_attention", 1),  # the gate
    "gemma3-window": (_GEMMA, "sliding_attention", 2),  # the post norms
    "gpt_oss-window": (_GPT_OSS, "sliding_attention", -_MLP),
    "gemma3-full": (_GEMMA, "full_attention", 2),
    "gpt_oss-full": (_GPT_OSS, "full_attention", -_MLP),
    "glm4_moe": ({**_GLM, **_EXPERTS}, None, -_MLP),
    "qwen2_moe": ({**_QWEN2_MOE, **_EXPERTS}, None, -_MLP),
    "mistral": ({"model_type": "mistral", "sliding_window": 48}, None, 0),
}


@pytest.mark.parametrize("name", ATTENTION_LAYERS)
@pytest.mark.slow_after(1)
def test_launches_of_other_families_attention_layers(double, name):
    (kind, rank), (fields, layer_type, further) = double, ATTENTION_LAYERS[name]
    # The first pass also makes constants that later ones reuse.
    _, (one, _), (two, waits) = (
        rank.run(budgets.launches_of_a_pass, DTYPES[kind], layers, fields, layer_type)[0] for layers in (1, 1, 2)
    )
    print(kind.__name__, name, (two - one).total(), two - one)
    assert 5 < (two - one).total() <= {DoubleCuda: 12, DoubleNpu: 14}[kind] + further
    assert not waits


def test_a_pass_is_one_graph_and_the_host_waits_only_for_tokens_of_earlier_passes(double):
    kind, rank = double
    (_, prefill_waits), first, second, (_, last_waits) = rank.run(budgets.steps_of_a_replica, DTYPES[kind], 11)[0]
    assert (first[0]["graph"], second[0]["graph"]) == (8, 2) and not {"mm", "_attend", "npu_rms_norm"} & second[
        0
    ].keys()
    # The first eight passes are awaited only once the next ones are queued.
    assert (prefill_waits, first[1], second[1], last_waits) == (["an event"], [], ["an event"], ["an event"])


def test_tritons_kernel_loads_a_prompt_once_for_its_group_and_no_dead_key():
    with closing(ForkedGroup(1, Parallel(), DoubleCuda())) as rank:
        assert rank.run(budgets.keys_that_triton_loads) == [2 * budgets.PROMPT + 6]


@pytest.mark.parametrize(("kind", "most"), [(DoubleCuda, 1.15), (DoubleNpu, 1.25)])
def test_keys_read_pages_held_and_captures_under_a_long_tail(kind, most):
    with closing(ForkedGroup(1, Parallel(), kind())) as rank:
        (found,) = rank.run(budgets.long_tail, DTYPES[kind])
    # A prompt that was read more often than it is due would count against the responses.
    read_over_alive = (found["keys read"] - found["prompt keys due"]) / found["response keys alive"]
    print(kind.__name__, read_over_alive, found)
    assert 400 < found["mean length"] < 600 and 1 <= read_over_alive <= most
    assert 0 < found["most spare pages a sequence"] <= 1
    assert 0 < found["captures"] <= 9 and found["later captures"] == 0


@pytest.mark.parametrize(
    ("kind", "devices", "role", "mc2"),
    [
        (DoubleCuda, 1, {}, False),
        (DoubleNpu, 4, {"parallel": {"tp": 2}}, False),
        (DoubleNpu, 4, {"parallel": {"pp": 2, "vpp": 2, "cp": 2}, "recompute": {"granularity": "full"}}, False),
        (DoubleNpu, 4, {"parallel": {"tp": 2, "pp": 2}}, True),
        (DoubleNpu, 4, {"parallel": {"tp": 2, "sequence_parallel": False}}, False),
    ],
)
@pytest.mark.slow_after(2)
def test_an_update_neither_waits_between_micro_batches_nor_rounds_a_weights_gradient(kind, devices, role, mc2):
    role = RoleConfig(**role)
    with closing(ForkedGroup(devices, role.parallel, kind(Switches(use_mc2=mc2)))) as ranks:
        by_rank = ranks.run(budgets.costs_of_updates, DTYPES[kind], role, (2, 4))
    for (rounded, waits, scoring_waits), more in by_rank:
        assert more == (rounded, waits, scoring_waits) and not rounded and len(scoring_waits) <= 1
    assert by_rank[-1][0][2] == ["a blocking cpu"]


@pytest.mark.parametrize(("permutes", "waits_in_each"), [(True, False), (False, True)])
def test_experts_that_are_all_on_the_rank_need_no_wait(permutes, waits_in_each):
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with closing(ForkedGroup(1, Parallel(), DoubleNpu(Switches(use_fused_moe_permute=permutes)))) as rank:
        (((_, of_two, _), (_, of_four, _)),) = rank.run(
            budgets.costs_of_updates, "bfloat16", RoleConfig(), (2, 4), experts
        )
    assert (len(of_four) > len(of_two)) == waits_in_each


@pytest.mark.parametrize("name", ["gpt_oss-window", "qwen3_5", "gemma3-window", "glm4_moe"])
@pytest.mark.parametrize("kind", [DoubleNpu, DoubleCuda])
@pytest.mark.slow_after(2)
def test_other_families_updates_do_not_wait_between_micro_batches(kind, name):
    fields, layer_type, _ = ATTENTION_LAYERS[name]
    fields = {**fields, "sliding_window": 6, "layer_types": layer_type and [layer_type]}
    with closing(ForkedGroup(1, Parallel(), kind())) as rank:
        ((of_two, of_three),) = rank.run(budgets.costs_of_updates, DTYPES[kind], RoleConfig(), (2, 3), fields)
    assert of_two[1:] == of_three[1:]


def test_the_count_of_rounded_gradients_sees_them():
    with closing(ForkedGroup(1, Parallel(), DoubleNpu(Switches(use_fused_wgrad=False)))) as rank:
        (((rounded, _, _),),) = rank.run(budgets.costs_of_updates, "bfloat16", RoleConfig(), (2,))
    assert len(rounded) == 2 * 4
