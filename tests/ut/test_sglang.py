"""Against a local server that validates with SGLang's own request types. SGLang itself needs a GPU."""

import enum
import json
import threading
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import torch.distributed as dist
import transformers

from checkpoint_convert.model_config import read_model_config
from mindrl import InputError, RunError
from mindrl.config.schema import RoleConfig, Rollout
from mindrl.protocol.specs import EngineSpec
from mindrl.sampling.engine_config import engine_config
from mindrl.sampling.sglang.sampler import SglangSampler, _Servers
from mindrl.sampling.sglang.server import sglang_options
from patches.devices.traits import traits_of
from tests.support import runs, sglang_double, tiny_models
from tests.support.forked_cluster import CONTEXT
from tests.support.processes import Command, wait_until
from tests.support.wheels import wheel_path

HOST = {"rollout.engine": "sglang", "rollout.sync": {"transport": "host", "bucket_mb": 0.02}}
WARM = {"rollout.temperature": 0.7, "rollout.top_k": 9, "rollout.agreement.probe_interval": 1}


@pytest.fixture(scope="module")
def wheel():
    return sglang_double.Wheel(wheel_path("sglang", "0.5.23"))


@pytest.fixture
def installed(wheel, tmp_path):
    python = sglang_double.install_in_environment(tmp_path / "sglang", wheel.archive.filename)
    return {"rollout.engine": "sglang", "rollout.python": str(python)}


def servers_left():
    return [child for child in psutil.Process().children(recursive=True) if "run_server" in " ".join(child.cmdline())]


def assert_agrees(run):
    rows = [row for row in runs.metrics(run) if row["step"]]
    assert all(row["actor/grad_norm"] > 0 and 1 <= row["token_mult_prob_error"] < 1.0001 for row in rows)


@pytest.mark.slow
def test_two_servers_by_url_get_every_update_and_report_routes(wheel, tiny, tmp_path, monkeypatch):
    model = tiny("qwen3_moe", num_hidden_layers=2)
    monkeypatch.setenv("SGLANG_API_KEY", "secret")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    with (
        sglang_double.Server(wheel, model, api_key="secret") as a,
        sglang_double.Server(wheel, model, 2, api_key="secret") as b,
    ):
        engine = {"rollout.urls": [a.url, b.url], "rollout.replay_routes": True, "run.save_rollouts": True}
        run = runs.train(tmp_path, runs.sampling_settings(model), HOST, WARM, engine)
    assert_agrees(run)
    assert all(one.calls["generate"] > 8 and one.calls["version 1"] == 1 for one in (a, b))
    assert a.calls["update_weights_from_tensor"] > 10 and "routes" in runs.read_jsonl(next(run.glob("rollouts/*")))[0]
    assert not any("secret" in path.read_text(errors="ignore") for path in run.glob("*.*"))


def test_a_quantised_server_is_refused_before_it_gets_weights(wheel, tiny, tmp_path):
    model = tiny(num_hidden_layers=2)
    with sglang_double.Server(wheel, model) as server, pytest.raises(InputError, match="has fp8 weights; start it"):
        server.quantization = "fp8"
        runs.train(tmp_path, runs.sampling_settings(model), HOST, {"rollout.urls": server.url})
    assert not server.calls["update_weights_from_tensor"]


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.slow_after(1)
def test_adapters_from_fsdp2_arrive_merged_or_alone(wheel, tiny, tmp_path, merge):
    model = tiny(num_hidden_layers=2)
    with sglang_double.Server(wheel, model) as server:
        lora = {"actor": {"backend": "fsdp2", "lora": {"rank": 2}}, "actor.optimizer.lr": 0.01}
        engine = {"rollout.urls": server.url, "rollout.sync.merge_lora": merge}
        assert_agrees(runs.train(tmp_path, runs.sampling_settings(model, 3), HOST, lora, engine))
    assert (server.calls["end_weight_update"], server.adapter) == (3 if merge else 1, None)


def test_weights_go_by_broadcast_to_a_server_by_url(wheel, tiny, tmp_path, monkeypatch):
    # A file in place of torch's TCP store, which would ask DNS about 127.0.0.1.
    store = str(tmp_path / "store")
    monkeypatch.setattr("mindrl.protocol.side_groups.listening_store", lambda host: (dist.FileStore(store), 1))
    ours, theirs = CONTEXT.Pipe()
    server = CONTEXT.Process(target=sglang_double.serve_by_url, args=(wheel.archive.filename, tiny(), store, theirs))
    server.start()
    try:
        assert ours.poll(120)
        engine = {"rollout.engine": "sglang", "rollout.urls": (url := ours.recv()), "rollout.sync.bucket_mb": 0.05}
        assert_agrees(runs.train(tmp_path / "run", runs.sampling_settings(tiny()), engine))
        state = json.load(build_opener(ProxyHandler({})).open(f"{url}/server_info"))
    finally:
        server.kill()
    assert state["calls"]["update_weights_from_distributed"] > 4 and state["groups"] == 0


def test_a_launched_server_takes_turns_with_the_actor_and_ends_with_the_run(tiny, tmp_path, installed, forked):
    layouts = {"cluster.devices": 2, "actor.parallel.pp": 2, "rollout.parallel.tp": 2}
    evaluation = {"data.eval": "builtin:sums", "eval.max_prompts": 2, "rollout.engine_options": {"page_size": 16}}
    assert_agrees(runs.train(tmp_path / "run", runs.sampling_settings(tiny()), installed, WARM, layouts, evaluation))
    wait_until(lambda: not servers_left(), 10)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["device", "host"])
def test_each_rank_of_a_launched_server_gets_its_own_experts(tiny, tmp_path, installed, forked, transport):
    layouts = {"cluster.devices": 4, "actor.parallel": {"pp": 2, "ep": 2}, "rollout.parallel": {"tp": 4, "ep": 2}}
    sync = {"rollout.sync": {"transport": transport, "bucket_mb": 0.03}}
    model = tiny("qwen3_moe", num_hidden_layers=2)
    assert_agrees(runs.train(tmp_path / "run", runs.sampling_settings(model), installed, WARM, layouts, sync))


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma3"])
@pytest.mark.slow_after(1)
def test_a_server_by_url_gets_the_tensors_of_the_checkpoint_that_it_serves(wheel, tiny, tmp_path, kind):
    with sglang_double.Server(wheel, tiny(kind)) as server:
        assert_agrees(runs.train(tmp_path, runs.sampling_settings(tiny(kind)), HOST, {"rollout.urls": server.url}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "layouts"),
    [
        ("gpt_oss", {}, {"cluster.devices": 2, "rollout.parallel": {"tp": 2, "ep": 2}}),
        ("qwen3_5_moe", {"layer_types": ["linear_attention", "full_attention"] * 2}, {}),
    ],
)
def test_a_launched_server_runs_a_newer_family(tiny, tmp_path, installed, forked, kind, changes, layouts):
    settings = runs.sampling_settings(tiny(kind, **changes)), installed, layouts, {"rollout.sync.bucket_mb": 0.01}
    assert_agrees(runs.train(tmp_path / "run", *settings))


@pytest.mark.skipif(
    tiny_models.IS_TRANSFORMERS_5_5,
    reason="SGLang's classes are built on the transformers that it pins, 5.19, and read another rope on 5.5",
)
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5"])
def test_sglangs_own_config_classes_read_a_hybrid_models_layers_and_rope(wheel, tiny, kind):
    rope = {**tiny_models.YARN, "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    layers = {"layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"]}
    model = read_model_config(tiny(kind, rope_parameters=rope, mlp_only_layers=[], **layers))
    names = {"PretrainedConfig": transformers.PreTrainedConfig, "enum": enum, "Mamba2CacheParams": None}
    names["HybridLayerType"] = wheel.definition("srt/configs/qwen3_next.py", "HybridLayerType", **names)
    config_class = names["Qwen3NextConfig"] = wheel.definition("srt/configs/qwen3_next.py", "Qwen3NextConfig", **names)
    if kind == "qwen3_5":
        config_class = wheel.definition("srt/configs/qwen3_5.py", "Qwen3_5TextConfig", **names)

    config = config_class(**engine_config(model, "bfloat16", "sglang"))
    assert (config.full_attention_layer_ids, config.rope_theta, config.partial_rotary_factor) == ([2], 5e5, 0.5)
    assert rope.items() <= config.rope_parameters.items()


@pytest.mark.slow
def test_a_launched_server_that_dies_is_named(tiny, tmp_path, installed):
    def kill_after_a_step():
        wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() and runs.metrics(tmp_path / "run"))
        servers_left()[0].kill()

    threading.Thread(target=kill_after_a_step, daemon=True).start()
    with pytest.raises(RunError, match=r"SGLang (exited with code -9|at http://127.0.0.1:\d+ failed on)") as raised:
        runs.train(tmp_path / "run", runs.sampling_settings(tiny(), 10**4), installed, HOST)
    log = tmp_path / "run/worker_logs/actor/rank_0.sglang.log"
    assert str(raised.value).endswith(f"; see {log}") and "'api_key': '<key>'" in log.read_text()


@pytest.mark.slow
def test_a_server_that_cannot_build_its_kernels_leaves_the_cause_and_its_log_on_ray(tiny, tmp_path, installed):
    (tmp_path / "sglang/bin/ninja").write_text("#!/bin/sh\necho nvcc: not found\n")
    layouts = {"cluster.devices": 2, "rollout.devices": 1}
    arguments = runs.as_arguments("run", runs.sampling_settings(tiny()), installed, layouts)
    with Command.mindrl("train", *arguments, folder=tmp_path) as command:
        assert command.finish(1).endswith(
            "error: sampler rank 0 failed during add_engine: SGLang exited with code 1: RuntimeError: Failed to build "
            f"JIT module rope; see {tmp_path}/run/worker_logs/sampler/rank_0.sglang.log\n"
        )
    assert "nvcc: not found" in (tmp_path / "run/worker_logs/sampler/rank_0.sglang.log").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "sglang, which is not installed"), ({"rollout.python": "/absent"}, "rollout.python cannot be run")],
)
def test_an_absent_sglang_is_named(tiny, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        runs.train(tmp_path, runs.sampling_settings(tiny()), {"rollout.engine": "sglang", **settings})


@pytest.mark.parametrize(
    ("device", "family", "backup", "fp32"),
    [("npu", "deepseek_v3", True, False), ("npu", "llama", False, False), ("cuda", "deepseek_v3", False, True)],
)
def test_sleep_keeps_ascends_rope_tables_and_cudas_logits_are_float32(tiny, device, family, backup, fp32):
    rollout = Rollout(engine="sglang", max_model_len=9)
    spec = EngineSpec(RoleConfig(), read_model_config(tiny(family)), None, "bfloat16", False, 1.0, rollout=rollout)
    place = SimpleNamespace(
        name=device, traits=traits_of(device), torch_device=SimpleNamespace(index=0), deterministic=False
    )
    options = sglang_options(spec, "", place)
    assert (options["enable_weights_cpu_backup"], options["enable_fp32_lm_head"]) == (backup, fp32)


def shorten_the_timeout_after_a_sync(monkeypatch):
    """On a busy machine, loading weights could miss a short limit too."""
    load_weights = SglangSampler.load_weights

    def load_and_shorten(sampler, *arguments):
        load_weights(sampler, *arguments)
        sampler.clients[0].timeout = 1

    monkeypatch.setattr(SglangSampler, "load_weights", load_and_shorten)


@pytest.mark.parametrize(
    ("fault", "message"), [("empty", "returned 0 tokens"), ("drop", "RemoteDisconnected"), ("hang", "no answer in 1 s")]
)
@pytest.mark.slow_after(1)
def test_a_fault_is_retried_and_then_named(wheel, tiny, tmp_path, monkeypatch, fault, message):
    model, one = tiny(num_hidden_layers=1), {"rollout.prompts_per_step": 1, "rollout.max_new_tokens": 2}
    with sglang_double.Server(wheel, model) as server:
        engine = {"rollout.urls": server.url, "rollout.retries": 1, "run.save_rollouts": True}
        settings = runs.sampling_settings(model, 1), HOST, one, engine
        server.faults = [None] * 14 + [fault]
        run = runs.train(tmp_path / "retried", *settings)
        assert len(runs.read_jsonl(next(run.glob("rollouts/*")))) == 4 and server.calls["generate"] == 4 + 9 + 4 + 1
        server.faults = [fault] * 99
        if fault == "hang":
            shorten_the_timeout_after_a_sync(monkeypatch)
        with pytest.raises(RunError, match=rf"failed on /generate in 2 attempt\(s\): .*{message}"):
            runs.train(tmp_path / "failed", *settings)


def test_a_stop_token_that_an_abort_hides_is_not_generated_past():
    drawn = [[-0.5, token, None] for token in (5, 6, 2)]
    reply = {"meta_info": {"finish_reason": {"type": "abort"}, "output_token_logprobs": drawn}}
    sample = SimpleNamespace(request=SimpleNamespace(group=0), position=0, is_pausing=True)
    response = _Servers._read(None, reply, sample)
    assert (response.ids.tolist(), response.logprobs.tolist(), response.finish) == ([5, 6], [-0.5, -0.5], "paused")


def test_partial_rollouts_are_aborted_and_go_on_under_new_weights(wheel, tiny, tmp_path):
    model = tiny(num_hidden_layers=1, eos_token_id=list(range(4)))
    with sglang_double.Server(wheel, model, delay=0.02) as server:
        ahead = {
            "max_staleness": 1,
            "partial": True,
            "max_new_tokens": 30,
            "prompts_per_step": 1,
            "samples_per_prompt": 3,
        }
        settings = {
            "rollout.urls": server.url,
            "run.save_rollouts": True,
            **{f"rollout.{k}": v for k, v in ahead.items()},
        }
        run = runs.train(tmp_path, runs.sampling_settings(model, 5), HOST, settings)
    rows = [row for path in run.glob("rollouts/*") for row in runs.read_jsonl(path)]
    assert (
        len(rows) == 15 and server.calls["abort_request"] and any(len(set(row["weight_versions"])) > 1 for row in rows)
    )
