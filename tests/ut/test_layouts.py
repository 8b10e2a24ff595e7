"""The layout never changes the answer."""

import functools
import json

import pytest

from tests.support import runs, tiny_models
from tests.support.runs import assert_close_per_tensor

pytestmark = pytest.mark.usefixtures("forked")

COMMON = {
    "algorithm": {"kl_coef": 0.3, "entropy_coef": 0.05},
    "actor.optimizer": {"lr": 3e-3, "eps": 1e-3, "weight_decay": 0.1},
    **runs.keep_gradient(),
}
FULL = {"actor.recompute": {"granularity": "full"}}
OFFLOAD = {
    "actor.offload": {"parameters": True, "gradients": True, "optimizer": True},
    "reference.offload.parameters": True,
}
SELECTIVE = {"actor.recompute": {"granularity": "selective", "modules": ["core_attn", "mlp", "moe"]}}
LAYOUTS = [
    ("llama", 4, {}, {}),  # more ranks than groups with work, so some have only empty micro-batches
    ("llama", 2, {"tp": 2, "sequence_parallel": False}, {"cluster.cpu_gemm": "onednn"}),
    ("llama", 4, {"tp": 4}, {"cluster.cpu_gemm": "default"}),  # above the KV heads; the vocabulary is padded
    ("llama", 3, {"pp": 3, "layers": [1, 2, 1]}, FULL),
    ("llama", 2, {"pp": 2, "vpp": 2}, {}),
    ("llama", 3, {"cp": 3}, {}),  # does not divide the heads
    ("llama", 4, {"tp": 2, "pp": 2}, {"cluster.cpu_gemm": "onednn", **OFFLOAD}),
    ("mistral", 4, {"cp": 2}, {"actor.optimizer.distributed": False, **SELECTIVE}),
    ("qwen2", 4, {"tp": 2, "sequence_parallel": False, "cp": 2}, {"cluster.cpu_gemm": "default"}),
    ("qwen3", 4, {"tp": 2, "cp": 2}, {"actor.recompute": {"granularity": "full", "method": "block", "layers": 3}}),
    ("qwen3", 4, {"tp": 4, "sequence_parallel": False}, {}),
    ("qwen3", 4, {"cp": 4}, {"actor.optimizer.swap_optimizer": True}),
    ("qwen3", 4, {"pp": 2, "vpp": 2, "cp": 2}, FULL),
    ("qwen3_moe", 4, {"ep": 2}, OFFLOAD),
    ("qwen3_moe", 2, {"tp": 2}, {}),  # whole experts on each TP rank, which see different tokens
    ("qwen3_moe", 4, {"tp": 2, "ep": 4}, SELECTIVE),
    ("qwen3_moe", 4, {"tp": 2, "ep": 2, "etp": 2}, {}),
    ("mixtral", 4, {"pp": 2, "cp": 2, "ep": 2}, FULL),
    ("mixtral", 4, {"tp": 2, "etp": 2}, {}),
    ("deepseek_v3", 2, {"tp": 2, "ep": 2}, SELECTIVE),
    ("deepseek_v3", 4, {"tp": 2, "pp": 2, "ep": 2, "layers": [1, 3]}, FULL),  # the first stage has no experts
    ("deepseek_v3", 4, {"pp": 2, "ep": 2, "layers": [1, 3]}, {}),
    ("deepseek_v3", 4, {"cp": 2, "ep": 4}, {}),
    ("deepseek_v3", 4, {"pp": 2, "vpp": 2, "ep": 2}, {}),
]


def name_of(case):
    family, devices, parallel = case[:3]
    return "-".join([family, f"{devices}ranks", *(f"{key}{value}".replace(" ", "") for key, value in parallel.items())])


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    @functools.cache
    def run(settings):
        return runs.train(tmp_path_factory.mktemp("one"), *json.loads(settings))

    return lambda *settings: run(json.dumps(settings, default=str))


def assert_same_run(run, expected_run, roles=("",)):
    for found, expected in zip(
        runs.without_times(runs.metrics(run)), runs.without_times(runs.metrics(expected_run)), strict=True
    ):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    for role in roles:
        assert_close_per_tensor(runs.last_gradient(run, role), runs.last_gradient(expected_run, role))
    assert_close_per_tensor(runs.tensors(run / "hf"), runs.tensors(expected_run / "hf"), 1e-5)


def spread(devices, parallel):
    return {"cluster.devices": devices, "actor.parallel": parallel, "actor.max_tokens_per_micro_batch": 24}


@pytest.mark.parametrize("case", LAYOUTS, ids=name_of)
@pytest.mark.slow_after(16)
def test_two_updates_match_one_rank(tmp_path, tiny, rollouts, on_one_rank, case):
    family, devices, parallel, extra = case
    settings = runs.replay_settings(tiny(family), rollouts, 2), COMMON, {"reference.path": tiny(family, seed=1)}
    assert_same_run(runs.train(tmp_path, *settings, spread(devices, parallel), extra), on_one_rank(*settings))


def test_ranks_with_no_samples_at_all(tmp_path, tiny, on_one_rank):
    rows = [{**row, "reward": 1.0} if row["step"] == 1 else row for row in runs.random_rollouts(2, group_sizes=(2,))]
    settings = (
        runs.replay_settings(tiny("qwen3_moe"), runs.write_jsonl(tmp_path / "rows.jsonl", rows), 2),
        runs.keep_gradient(),
    )
    assert_same_run(runs.train(tmp_path / "run", *settings, spread(4, {"ep": 4})), on_one_rank(*settings))


def test_latent_attention_under_tp_without_sequence_parallelism(tmp_path, tiny, rollouts, on_one_rank):
    """Megatron's own module gives right logits and wrong gradients here."""
    model = tiny("deepseek_v3", first_k_dense_replace=4)
    settings = runs.replay_settings(model, rollouts), COMMON
    assert_same_run(
        runs.train(tmp_path, *settings, spread(2, {"tp": 2, "sequence_parallel": False})), on_one_rank(*settings)
    )


def test_roles_with_layouts_and_pools_of_their_own(tmp_path, tiny, rollouts, on_one_rank):
    ppo = {"stage": "ray_ppo", "critic.path": tiny("qwen3", scalar_head=True), "reference.path": tiny(seed=1)}
    critic = {"critic.optimizer": COMMON["actor.optimizer"], **runs.keep_gradient("critic")}
    settings = runs.replay_settings(tiny(), rollouts, 2), COMMON, ppo, critic
    layouts = {"reference.parallel": {"pp": 2}, "critic.devices": 2, "critic.parallel": {"tp": 2}}
    run = runs.train(tmp_path, *settings, spread(4, {"cp": 2}), layouts)
    assert_same_run(run, on_one_rank(*settings), roles=("", "critic"))


ALGORITHMS = [
    {"stage": "ray_ppo", "algorithm.lam": 0.7, "critic.optimizer": COMMON["actor.optimizer"]},
    {"algorithm": {"policy_loss": "gspo", "advantage_estimator": "rloo", "loss_aggregation": "seq-mean-token-mean"}},
    {"algorithm": {"policy_loss": "cispo", "advantage_estimator": "reinforce++", "importance": {"correction": "mask"}}},
    {
        "algorithm": {
            "dual_clip": 1.01,
            "advantage_estimator": "dr_grpo",
            "loss_aggregation": "seq-mean-token-sum-norm",
        },
        "algorithm.horizon": 9,
        "algorithm.importance": {"correction": "truncate", "level": "sequence"},
    },
]


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["ppo", "gspo-rloo", "cispo-reinforce++", "dual_clip-dr_grpo"])
@pytest.mark.slow_after(1)
def test_algorithms_under_dp_and_cp(tmp_path, tiny, on_one_rank, algorithm):
    rows = [{**row, "logprobs": [-4.4] * len(row["response_ids"])} for row in runs.random_rollouts(2)]
    shared = {
        "reference.path": tiny(seed=1),
        "algorithm.kl_coef": 0.3,
        "algorithm.epochs": 2,
        "algorithm.updates_per_step": 2,
    }
    optimizer = {"actor.optimizer": COMMON["actor.optimizer"], **runs.keep_gradient()}
    settings = (
        runs.replay_settings(tiny(), runs.write_jsonl(tmp_path / "rows.jsonl", rows), 2),
        optimizer,
        algorithm,
        shared,
    )
    roles = ("", "critic") if "stage" in algorithm else ("",)
    assert_same_run(runs.train(tmp_path / "run", *settings, spread(4, {"cp": 2})), on_one_rank(*settings), roles)


SAMPLING = [
    ("llama", 4, {"tp": 2, "pp": 2, "vpp": 2}),
    ("qwen3", 4, {"tp": 4, "sequence_parallel": False}),
    ("qwen2", 4, {"cp": 2}),  # four replicas for three prompts
    ("qwen3_moe", 4, {"tp": 2, "ep": 2, "etp": 2}),
    ("deepseek_v3", 4, {"tp": 2, "ep": 4}),
    ("mixtral", 4, {"pp": 2, "ep": 2}),
]


def assert_same_samples(run, expected_run):
    for path in sorted(expected_run.glob("rollouts/*")):
        for found, expected in zip(runs.read_jsonl(run / "rollouts" / path.name), runs.read_jsonl(path), strict=True):
            assert found["response_ids"] == expected["response_ids"]
            assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    assert path.name == "step_0000002.jsonl"


def sampled(model):
    return runs.sampling_settings(model), {"run.save_rollouts": True, "actor.optimizer": {"lr": 1e-2, "eps": 1e-3}}


@pytest.mark.parametrize("case", SAMPLING, ids=name_of)
@pytest.mark.slow_after(1)
def test_sampling_draws_the_same_tokens(tmp_path, tiny, on_one_rank, case):
    family, devices, parallel = case
    run = runs.train(tmp_path, *sampled(tiny(family)), spread(devices, parallel), {"rollout.max_sequences": 3})
    assert_same_samples(run, on_one_rank(*sampled(tiny(family))))


@pytest.mark.parametrize("case", [SAMPLING[0], SAMPLING[4], *SAMPLING[1:4], SAMPLING[5]], ids=name_of)
@pytest.mark.slow
def test_ranks_preempt_alike(tmp_path, tiny, on_one_rank, case):
    family, devices, parallel = case
    settings = *sampled(tiny(family)), {"rollout.max_new_tokens": 30, "rollout.samples_per_prompt": 8}
    run = runs.train(tmp_path, *settings, spread(devices, parallel), {"rollout.kv_cache_tokens": 160})
    assert_same_samples(run, on_one_rank(*settings))
    assert "sequences are preempted" in (run / "train.log").read_text()
    assert max(row["token_mult_prob_error"] for row in runs.metrics(run)) < 1.001


def test_a_sampler_of_another_layout_gets_every_update(tmp_path, tiny, on_one_rank):
    settings = sampled(tiny("deepseek_v3"))
    pools = {"rollout.devices": 2, "rollout.parallel": {"tp": 2, "etp": 2}, "actor.offload.parameters": True}
    run = runs.train(tmp_path, *settings, spread(4, {"ep": 2}), pools)
    assert_same_samples(run, on_one_rank(*settings))
    assert max(row["token_mult_prob_error"] for row in runs.metrics(run)) < 1.0001


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(tmp_path, tiny, rollouts, on_one_rank, dtype):
    settings = runs.replay_settings(tiny("qwen3"), rollouts), COMMON, {"reference.path": tiny("qwen3", seed=1)}
    run = runs.train(tmp_path, *settings, spread(4, {"tp": 2}), {"model.dtype": dtype}, OFFLOAD)
    # About ten roundings deep: 2^-8 each in bfloat16, and 2^-11 in float16.
    tolerance = 0.1 if dtype == "bfloat16" else 0.015
    assert_close_per_tensor(runs.last_gradient(run), runs.last_gradient(on_one_rank(*settings)), tolerance)
    weights, masters = runs.tensors(run / "hf"), runs.tensors(runs.last_checkpoint(run), "master")
    runs.assert_bit_equal(weights, {name: master.to(weights[name].dtype) for name, master in masters.items()})
    assert (masters["model.norm.weight"] != weights["model.norm.weight"]).any()
    assert tiny_models.load(run / "hf").config.model_type == "qwen3"
