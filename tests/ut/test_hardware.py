"""On this machine's accelerators: `bash shell_scripts/run_tests.sh --hardware -n 0`."""

import pytest

import patches
from mindrl.cli import main
from tests.support import runs

pytestmark = pytest.mark.hardware
# Within every kernel's limits. Every token goes to every expert, so that rounding cannot change a route.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 2}
MODELS = {"qwen3": SIZES, "qwen3_moe": {**SIZES, "moe_intermediate_size": 128, "num_experts_per_tok": 4}}
LATENT = {**SIZES, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"head_dim": 64, "first_k_dense_replace": 2}
# A shared prefix and responses of several pages each.
LONG = {"data.system_prompt": "be brief. " * 20, "rollout.max_new_tokens": 150}


@pytest.fixture
def device():
    found = patches.get_device()
    assert found.name != "cpu", "no accelerator is visible"
    return found


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_kernels_and_collectives(device, dtype):
    assert main(["doctor", "--dtype", dtype]) == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
@pytest.mark.parametrize(
    ("family", "devices", "parallel"),
    [
        ("qwen3", 1, {}),
        ("qwen3_moe", 1, {}),
        ("qwen3", 2, {}),
        ("qwen3", 2, {"pp": 2}),
        ("qwen3", 2, {"cp": 2}),
        ("qwen3_moe", 2, {"tp": 2, "ep": 2}),
    ],
)
def test_an_update_equals_the_cpus(device, tiny, rollouts, tmp_path, family, devices, parallel, dtype, tolerance):
    if devices > device.count():
        pytest.skip(f"needs {devices} devices")
    settings = runs.replay_settings(tiny(family, **MODELS[family]), rollouts, 2), runs.keep_gradient()
    layout = {"cluster.device": device.name, "cluster.devices": devices, "actor.parallel": parallel}
    found = runs.train(tmp_path / "device", *settings, layout, {"model.dtype": dtype, "kernels.use_mc2": True})
    expected = runs.train(tmp_path / "cpu", *settings)
    runs.assert_close_per_tensor(runs.last_gradient(found), runs.last_gradient(expected), tolerance)


@pytest.mark.parametrize(
    ("family", "devices", "more"),
    [
        ("qwen3", 1, {}),
        ("qwen3", 1, {"rollout.top_p": 0.9, "actor.lora.rank": 8}),
        ("qwen3", 1, {"rollout.kv_cache_tokens": 1024}),
        ("qwen3_moe", 1, {}),
        ("deepseek_v3", 1, {}),
        ("qwen3", 2, {"actor.parallel.tp": 2}),
        ("qwen3_moe", 2, {"actor.parallel.tp": 2}),
    ],
)
def test_sampling_by_graphs_agrees_with_training_and_repeats(device, tiny, tmp_path, family, devices, more):
    if devices > device.count():
        pytest.skip(f"needs {devices} devices")
    settings = runs.sampling_settings(tiny(family, **{**MODELS, "deepseek_v3": LATENT}[family]), 3), LONG, more
    on_device = {"cluster": {"device": device.name, "devices": devices, "deterministic": True}}
    first, second = (runs.train(tmp_path / name, *settings, on_device) for name in "ab")
    assert max(row["token_mult_prob_error"] for row in runs.metrics(first)) < 1.1
    runs.assert_same_results(first, second)
    # Before sm_90, torch's grouped GEMM waits for the host.
    may_wait = family == "qwen3_moe" and device.name == "cuda" and device.api.get_device_capability() < (9, 0)
    assert may_wait or "without a graph" not in (first / "train.log").read_text()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_in_float32_the_sampler_agrees_closely_under_preemption(device, tiny, tmp_path, family):
    settings = runs.sampling_settings(tiny(family)), LONG, {"model.dtype": "float32", "rollout.kv_cache_tokens": 1024}
    run = runs.train(tmp_path, *settings, {"cluster.device": device.name, "cluster.devices": 1})
    assert max(row["token_mult_prob_error"] for row in runs.metrics(run)) < 1.001


@pytest.mark.parametrize("family", MODELS)
def test_the_doctor_passes_a_recipe(device, tiny, tmp_path, family):
    settings = {**runs.sampling_settings(tiny(family, **MODELS[family])), "cluster.device": device.name}
    assert main(["doctor", *runs.as_arguments(tmp_path, settings)]) == 0
