"""Whole runs through the accelerators' code, on doubles that also trap `torch.cuda` and misplaced tensors."""

import threading
from collections import Counter
from contextlib import closing
from importlib.util import find_spec

import pytest

from mindrl import RunError
from mindrl.cluster import connect
from mindrl.config.schema import Parallel
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.training.lora.adapters import Adapters
from tests.support import device_doubles, runs, step_watch
from tests.support.forked_cluster import ForkedCluster, ForkedGroup

DENSE = {"rms_norm", "swiglu", "rotate", "tree_attention"}
HALF_PRODUCTS = {"wide_linear", "accumulate_product"}
EXPERTS = {"grouped_matmul", "accumulate_grouped_product", "permute", "unpermute"}
MC2 = {"gather_matmul", "matmul_scatter"}
TRITON = {"rms_norm", "swiglu", "rotate", "softmax_statistics", "logit_gradients"}
# Two steps, since Megatron overlaps its sums only from the second.
LEARNING = {**runs.keep_gradient(), "algorithm": {"entropy_coef": 0.01}, "rollout.temperature": 0.8}
SMALL_STEPS = {"actor.optimizer.lr": 1e-9, "actor.max_tokens_per_micro_batch": 40}


@pytest.fixture
def watched():
    """Puts the runs under `step_watch`, which slows them by half. With --slow, all runs are."""


@pytest.fixture
def used(monkeypatch, tmp_path, request):
    """Runs on the doubles. It counts the kernels that the model called, after the self-test."""
    is_watched = "watched" in request.fixturenames or request.config.getoption("--slow")
    monkeypatch.syspath_prepend(device_doubles.install_as_plugins(tmp_path))
    calls, usual = Counter(), connect._cluster

    class Counting(ForkedCluster):
        def start(self, pools):
            by_role = super().start(pools)
            for group in self.groups if is_watched else ():
                group.run(step_watch.watch)
            return by_role

        def close(self):
            for group in self.groups:
                if len(group.last.results) == len(group.last.ranks):
                    calls.update(sum(group.run(device_doubles.kernel_calls), Counter()))
            super().close()

    def choose(recipe, device, pools):
        return usual(recipe, device, pools) if device.name == "cpu" else Counting(device, recipe.cluster.env)

    monkeypatch.setattr(connect, "_cluster", choose)
    return calls


def compare(tmp_path, settings, on_device, tolerance=1e-4):
    expected = runs.train(tmp_path / "cpu", settings, {"model.dtype": "float32"})
    found = runs.train(tmp_path / "device", settings, {"model.dtype": "float32", "cluster.devices": 1, **on_device})
    runs.assert_close_per_tensor(runs.last_gradient(found), runs.last_gradient(expected), tolerance)
    return found, expected


@pytest.mark.parametrize(
    ("family", "devices", "actor", "kernels"),
    [
        ("qwen3", 1, {}, DENSE),
        ("llama", 4, {"parallel": {"tp": 2}}, DENSE | MC2),
        ("qwen2", 4, {"parallel": {"pp": 2, "vpp": 2}, "recompute": {"granularity": "full"}}, DENSE),
        ("deepseek_v3", 4, {"parallel": {"tp": 2, "cp": 2, "ep": 4}}, DENSE | EXPERTS | MC2),
        (
            "qwen3_moe",
            4,
            {"parallel": {"tp": 2, "ep": 2, "etp": 2}, "recompute": {"granularity": "selective", "modules": ["moe"]}},
            DENSE | EXPERTS | MC2,
        ),
        ("deepseek_v3", 2, {"recompute": {"granularity": "selective", "modules": ["moe"]}}, DENSE | EXPERTS),
    ],
)
@pytest.mark.slow_after(3)
def test_the_npu_path_gives_the_cpus_gradient(tiny, rollouts, tmp_path, used, family, devices, actor, kernels):
    settings = {**runs.replay_settings(tiny(family), rollouts, steps=2), **LEARNING, **SMALL_STEPS}
    on_device = {"cluster.device": "lenient", "cluster.devices": devices, "kernels.use_mc2": kernels >= MC2}
    compare(tmp_path, settings, {**on_device, **{f"actor.{key}": value for key, value in actor.items()}})
    assert set(used) == kernels


def test_fsdp2_and_adapters_keep_to_the_npu(tiny, rollouts, tmp_path, used, watched):
    settings = {**runs.replay_settings(tiny("qwen3_moe"), rollouts, steps=2), **LEARNING, **SMALL_STEPS}
    layout = {"cluster.device": "lenient", "cluster.devices": 2, "actor.parallel.ep": 2}
    compare(tmp_path, settings, {**layout, "actor.backend": "fsdp2", "cluster.device": "host"})
    assert set(used) == {"tree_attention", "permute", "unpermute", "grouped_matmul"}
    adapted = runs.train(tmp_path / "lora", settings, layout, {"actor.lora.rank": 2, "model.dtype": "float32"})
    assert runs.metrics(adapted)[1]["actor/grad_norm"] > 0


def test_within_the_npus_limits_every_operator_trains_in_bfloat16(tiny, rollouts, tmp_path, used, watched):
    # Every token goes to every expert, so that rounding cannot change a route.
    sizes = {"hidden_size": 256, "head_dim": 128, "num_hidden_layers": 1, "num_experts_per_tok": 4}
    settings = {**runs.replay_settings(tiny("qwen3_moe", **sizes), rollouts), **LEARNING}
    layout = {"cluster.devices": 2, "actor.parallel": {"tp": 2, "ep": 2}, "kernels.use_mc2": True}
    found, _ = compare(tmp_path, settings, {"cluster.device": "npu", "model.dtype": "auto", **layout}, tolerance=0.15)
    assert set(used) == DENSE | EXPERTS | MC2 | HALF_PRODUCTS and "portable" not in (found / "train.log").read_text()


def test_beyond_a_limit_the_portable_operator_serves_and_says_so_once(tiny, rollouts, tmp_path, used):
    settings = {**runs.replay_settings(tiny("mixtral"), rollouts, steps=2), **LEARNING, **SMALL_STEPS}
    switches = {"use_mc2": True, "use_fused_rmsnorm": False, "overlap_expert_all_to_all": False}
    layout = {"cluster.devices": 2, "actor.parallel": {"tp": 2, "ep": 2}}
    found, _ = compare(tmp_path, settings, {"cluster.device": "npu", "kernels": switches, **layout})
    assert set(used) == {"swiglu", "rotate", "tree_attention", "grouped_matmul"}
    log = (found / "train.log").read_text()
    assert log.count("npu_moe_token_permute needs bfloat16, so the portable operator is used") == 1
    assert log.count("npu_all_gather_base_mm needs float16 or bfloat16") == 1


def test_ppo_samples_saves_and_resumes_on_the_npu_as_on_the_cpu(tiny, tmp_path, used):
    settings = {**runs.sampling_settings(tiny("deepseek_v3")), **LEARNING, "stage": "ray_ppo", "algorithm.kl_coef": 0.1}
    settings |= {**SMALL_STEPS, "reward_model.path": tiny("llama", scalar_head=True), "rollout.top_p": 0.9}
    offload = {"parameters": True, "gradients": True, "optimizer": True}
    on_device = {"cluster.device": "npu", "cluster.devices": 2, "rollout.devices": 1, "actor.offload": offload}
    runs.train(tmp_path / "device", settings, {**on_device, "model.dtype": "float32", "run.steps": 1})
    found, expected = compare(tmp_path, settings, on_device, tolerance=1e-3)
    assert [row["reward/mean"] for row in runs.metrics(found)] == pytest.approx(
        [row["reward/mean"] for row in runs.metrics(expected)], abs=1e-4
    )


TP2 = {"cluster.devices": 2, "actor.parallel.tp": 2}
PREEMPTING = {"rollout.kv_cache_tokens": 512, "rollout.top_k": 30}
SAMPLING = {"add_rms_norm", "write_cache", "rotate_and_cache", "paged_attention", "prefill_attention"}


@pytest.mark.parametrize(
    ("device", "family", "more", "notice"),
    [
        ("lenient", "llama", {}, None),
        ("lenient", "qwen3_moe", {**TP2, "actor.parallel.etp": 2, **PREEMPTING}, None),
        ("stale", "llama", {}, "it gives other logits"),
        ("lenient", "deepseek_v3", {**TP2, "rollout.top_p": 0.9}, None),
        ("npu", "qwen3", {}, "the portable paged_attention is in use"),
        ("lenient", "qwen2", {**TP2, "actor.lora.rank": 2, "actor.offload.parameters": True}, None),
        ("lenient", "llama", {"cluster.devices": 4, "actor.parallel": {"tp": 2, "pp": 2}}, ""),
        ("lenient", "mixtral", {"cluster.devices": 2, "actor.parallel.ep": 2, **PREEMPTING}, ""),
        ("lenient", "llama", {"rollout.eager": True}, ""),
        ("lenient", "llama", {"cluster.env": {"TASK_QUEUE_ENABLE": "2"}}, "TASK_QUEUE_ENABLE=2 forbids capture"),
    ],
)
@pytest.mark.slow_after(3)
def test_queued_passes_and_graphs_draw_the_cpus_tokens(tiny, tmp_path, used, device, family, more, notice):
    """With a `notice` there are no graphs, and unless it is empty the log gives it as the reason."""
    settings = {
        **runs.sampling_settings(tiny(family, num_hidden_layers=2), 2),
        **SMALL_STEPS,
        "run.save_rollouts": True,
    }
    # Sequences end within a run of passes, others take their places, and all share a cached prefix of over a page.
    settings |= {"rollout.max_new_tokens": 27, "rollout.max_sequences": 7, "data.system_prompt": "be brief. " * 12}
    settings |= {key: value for key, value in more.items() if key.startswith(("rollout.top", "actor.lora"))}
    settings["actor.max_tokens_per_micro_batch"] = 300
    expected = runs.train(tmp_path / "cpu", settings)
    found = runs.train(
        tmp_path / "device", settings, {"cluster.device": device, "cluster.devices": 1, "model.dtype": "float32"}, more
    )
    rows, expected_rows = (
        [row for path in sorted(run.glob("rollouts/*")) for row in runs.read_jsonl(path)] for run in (found, expected)
    )
    assert [row["response_ids"] for row in rows] == [row["response_ids"] for row in expected_rows]
    assert {row["finish"] for row in rows} == {"stop", "length"}
    assert max(row["token_mult_prob_error"] for row in runs.metrics(found)) < 1.001
    log = (found / "train.log").read_text()
    assert (used["replay"] > 20) == (notice is None) and ("without a graph" in log) == bool(notice)
    assert f"without a graph, which is slower: {notice}" in log or not notice
    if device == "lenient" and family != "deepseek_v3":
        assert set(used) >= SAMPLING


def test_a_capture_that_cannot_be_undone_stops_the_run_and_names_the_way_out(tiny, tmp_path, used):
    settings = {**runs.sampling_settings(tiny(num_hidden_layers=1), 1), "model.dtype": "float32"}
    settings |= {"cluster.device": "stuck", "cluster.devices": 1}
    with pytest.raises(
        AssertionError, match=r"DeviceError: .* beyond recovery; set rollout\.eager=true: the capture was invalidated"
    ):
        runs.train(tmp_path, settings)


def test_graphs_see_each_steps_adapters_and_merge_no_expert(tiny, tmp_path, used, watched, monkeypatch):
    def change(*arguments):
        assert threading.current_thread().name != NATIVE_SAMPLER
        return merged_change(*arguments)

    merged_change = Adapters.change
    monkeypatch.setattr(Adapters, "change", change)
    lora = {
        "actor.lora": {"rank": 2, "targets": ["linear_qkv", "experts.*.up_proj", "experts.1.down_proj"]},
        "actor.optimizer.lr": 0.1,
    }
    settings = runs.sampling_settings(tiny("qwen3_moe", num_hidden_layers=1), 2), lora, {"algorithm.kl_coef": 0.01}
    run = runs.train(tmp_path, *settings, {"cluster.device": "lenient", "cluster.devices": 1, "model.dtype": "float32"})
    last = runs.metrics(run)[-1]
    assert last["actor/kl"] > 0.01 and last["token_mult_prob_error"] < 1.001 and used["replay"] > 10


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_moe", "float32"), ("deepseek_v3", "float32"), ("qwen3", "float16")]
)
@pytest.mark.slow_after(1)
def test_the_cuda_path_samples_what_its_trainer_scores(tiny, tmp_path, used, family, dtype):
    pytest.importorskip("triton")
    model = tiny(family, num_hidden_layers=1, **({"first_k_dense_replace": 0} if family == "deepseek_v3" else {}))
    settings = {
        **runs.sampling_settings(model, 1),
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 5},
    }
    run = runs.train(tmp_path, settings, {"cluster.device": "cuda_double", "cluster.devices": 1, "model.dtype": dtype})
    assert runs.metrics(run)[0]["token_mult_prob_error"] < (1.001 if dtype == "float32" else 1.01)
    assert used["replay"] >= 4 and {"paged_attention", "draw_tokens", "add_rms_norm", "write_cache"} <= set(used)


@pytest.mark.parametrize(("free", "kept", "captures"), [(2**30, True, [2]), (12 * 2**20, False, range(3, 7))])
def test_graphs_last_while_the_cache_stays_and_its_size_is_kept_with_the_run(
    tiny, tmp_path, used, free, kept, captures
):
    settings = {**runs.sampling_settings(tiny(num_hidden_layers=1), 3), "model.dtype": "float32"}
    settings |= {"cluster.device": "lenient", "cluster.devices": 1, "rollout.max_new_tokens": 20}
    settings |= {"actor.max_tokens_per_micro_batch": 4096}
    unbroken = runs.train(tmp_path / "unbroken", settings, {"cluster.env.DOUBLE_FREE_BYTES": free})
    assert ("kept for its graphs" in (unbroken / "train.log").read_text()) == kept
    assert used["capture"] in captures  # the three steps meet two buckets, though not each step both

    runs.train(tmp_path / "resumed", settings, {"cluster.env.DOUBLE_FREE_BYTES": free, "run.steps": 1})
    resumed = runs.train(tmp_path / "resumed", settings, {"cluster.env.DOUBLE_FREE_BYTES": 2 * free})
    runs.assert_same_results(resumed, unbroken)
    assert runs.read_state(resumed)["token_budgets"] == runs.read_state(unbroken)["token_budgets"]


def test_the_automatic_token_budget_follows_free_memory(tiny, rollouts, tmp_path, used):
    settings = {**runs.replay_settings(tiny(), rollouts), "cluster.device": "npu", "cluster.devices": 1}
    scarce, twice, plenty = (
        runs.read_state(runs.train(tmp_path / str(mib), settings, {"cluster.env.DOUBLE_FREE_BYTES": mib * 2**20}))[
            "token_budgets"
        ]["actor npu tp=1 cp=1"]
        for mib in (32, 64, 8192)
    )
    assert 512 < scarce < 2 * scarce <= twice < plenty == 16384

    for steps, (mib, expected) in enumerate([(62, twice), (32, scarce)], 2):
        more = {"cluster.env.DOUBLE_FREE_BYTES": mib * 2**20, "run.steps": steps}
        resumed = runs.train(tmp_path / "64", settings, more)
        assert runs.read_state(resumed)["token_budgets"]["actor npu tp=1 cp=1"] == expected
        assert ("no longer fit" in (resumed / "train.log").read_text()) == (expected == scarce)


@pytest.mark.parametrize(("prompt", "captures"), [(40, 1), (4200, 2)])
@pytest.mark.slow_after(1)
def test_with_unbounded_prompts_only_a_long_sample_frees_the_cache(tiny, tmp_path, used, prompt, captures):
    model = tiny(num_hidden_layers=1, max_position_embeddings=40000)
    settings = {**runs.sampling_settings(model), "model.dtype": "float32", "data.system_prompt": "a" * prompt}
    environment = {"name": f"{runs.ROOT}/tests/support/environments.py:Echo", "options": {"turns": 1}}
    settings["rollout"] = {
        "prompts_per_step": 1,
        "samples_per_prompt": 2,
        "max_new_tokens": 4,
        "environment": environment,
    }
    # Too little to train on the whole context beside a cache.
    settings |= {"cluster.device": "lenient", "cluster.devices": 1, "cluster.env.DOUBLE_FREE_BYTES": 130 * 2**20}
    assert "kept for its graphs" in (runs.train(tmp_path, settings) / "train.log").read_text()
    assert used["capture"] == captures


@pytest.mark.parametrize(
    ("family", "dtype", "devices", "tolerance", "kernels"),
    [
        ("qwen3_moe", "float32", 2, 1e-4, TRITON | EXPERTS),
        ("qwen3", "float32", 2, 1e-4, TRITON),
        ("qwen3", "float16", 1, 2e-2, TRITON | HALF_PRODUCTS | {"tree_attention"}),
    ],
)
@pytest.mark.slow_after(1)
def test_the_cuda_path_gives_the_cpus_gradient(
    tiny, rollouts, tmp_path, used, family, dtype, devices, tolerance, kernels
):
    pytest.importorskip("triton")
    settings = {**runs.replay_settings(tiny(family, num_hidden_layers=1), rollouts), **LEARNING}
    on_device = {"cluster.device": "cuda_double", "cluster.devices": devices, "actor.parallel.tp": devices}
    scale = {"actor.optimizer.initial_loss_scale": 256} if dtype == "float16" else {}
    compare(tmp_path, settings, {**on_device, "model.dtype": dtype, **scale}, tolerance)
    assert set(used) == kernels


@pytest.mark.parametrize(
    ("device", "family", "kernels"),
    [
        ("lenient", "gpt_oss", {"clamped_swiglu", "windowed_attention"}),
        ("lenient", "qwen3_5_moe_text", {"sigmoid_gate"}),
        ("lenient", "gemma3_text", {"geglu", "windowed_attention"}),
        ("cuda_double", "gpt_oss", {"clamped_swiglu"}),
        ("cuda_double", "qwen3_5_moe_text", {"sigmoid_gate"}),
        ("cuda_double", "gemma3_text", {"geglu"}),
    ],
)
@pytest.mark.slow_after(2)
def test_windows_sinks_and_gates_give_the_cpus_gradient(
    tiny, rollouts, tmp_path, used, watched, device, family, kernels
):
    settings = {**runs.replay_settings(tiny(family), rollouts), **LEARNING}
    compare(tmp_path, settings, {"cluster.device": device})
    assert set(used) >= kernels


def test_a_wrong_kernel_stops_a_run_before_it_loads_weights(tiny, rollouts, tmp_path, used):
    settings = {**runs.replay_settings(tiny(), rollouts), "cluster.device": "broken", "cluster.devices": 1}
    with pytest.raises(RunError, match=r"npu_swiglu on rank 0: .* 5.0e-01 backward.*use_fused_swiglu=false"):
        runs.train(tmp_path / "run", settings)
    assert not list(tmp_path.glob("run/checkpoints/*"))
    assert len(runs.metrics(runs.train(tmp_path / "run", settings, {"kernels.use_fused_swiglu": False}))) == 1


def test_a_wrong_kernel_stops_only_the_models_that_need_it(tiny, rollouts, tmp_path, used):
    on_device = {"cluster.device": "broken_geglu", "cluster.devices": 1, "model.dtype": "float32"}
    assert runs.metrics(runs.train(tmp_path / "llama", runs.replay_settings(tiny(), rollouts), on_device))
    reference = {"reference.path": tiny("gemma3_text"), "algorithm.kl_coef": 0.1}
    with pytest.raises(RunError, match="npu_geglu on rank 0"):
        runs.train(tmp_path / "gemma", runs.replay_settings(tiny(), rollouts), on_device, reference)


@pytest.mark.parametrize(("kind", "dtype"), [("DoubleNpu", "bfloat16"), ("DoubleCuda", "float16")])
@pytest.mark.slow_after(1)
def test_the_self_test_finds_each_kernel_that_is_given_a_wrong_input(kind, dtype):
    with closing(ForkedGroup(1, Parallel(), getattr(device_doubles, kind)())) as rank:
        (verdicts,) = rank.run(device_doubles.verdicts_on_spoilt_kernels, dtype)
    assert verdicts.keys() >= SAMPLING | HALF_PRODUCTS | {"accumulate_grouped_product"}
    assert [name for name, found in verdicts.items() if found.status != "FAIL" or "is allowed" not in found.detail] == [
        name for name, found in verdicts.items() if found.status == "skipped"
    ]
    may_be_skipped = MC2 | {"grouped_matmul"} | (set() if find_spec("fla") else {"tree_delta_rule"})
    assert {name for name, found in verdicts.items() if found.status == "skipped"} <= may_be_skipped


def test_the_doubles_notice_a_misplaced_tensor_and_a_call_of_cuda():
    with closing(ForkedGroup(1, Parallel(), device_doubles.DoubleNpu())) as ranks:
        assert ranks.run(device_doubles.mistakes_noticed)[0] == [
            "add mixes host and device tensors",
            "mul mixes host and device tensors",
            "a device tensor is read as an array",
            "all_reduce is given a host tensor",
            "torch.cuda.synchronize was reached",
        ]
