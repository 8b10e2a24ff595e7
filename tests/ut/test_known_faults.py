"""Faults that users of other RL trainers have met, where no test of a feature covers them."""

import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch

from mindrl import RunError
from mindrl.protocol.requests import Request, SamplingSettings
from mindrl.rollout.engine import RolloutEngine
from mindrl.sampling.vllm.sampler import VllmSampler
from tests.support import plain_rl, runs, tiny_models, vllm_double
from tests.support.stock_megatron import router_bias_and_choice


def test_a_padding_id_that_is_also_the_end_stays_in_the_prompt_and_in_the_loss(tmp_path, tiny):
    model = tiny(pad_token_id=2)
    rows = [
        {"step": 1, "group": 0, "prompt_ids": [4, 2, 6], "response_ids": response, "reward": reward}
        for response, reward in (([5, 2], 1), ([7, 8, 9, 5], 0))
    ]
    run = runs.train(tmp_path / "run", runs.replay_settings(model, runs.write_jsonl(tmp_path / "a.jsonl", rows)))
    _, norm = plain_rl.grpo_step(
        plain_rl.Learner(tiny_models.load(model), lr=0.0, eps=1e-8, weight_decay=0.0), None, rows
    )
    # Advantages of 0.707 on two tokens and -0.707 on four.
    assert (runs.metrics(run)[0]["actor/loss"], runs.metrics(run)[0]["actor/grad_norm"]) == pytest.approx(
        (0.2357, norm), rel=1e-4
    )


def test_a_resumed_schedule_neither_restarts_nor_advances_twice(tmp_path, tiny, rollouts):
    decay = {"actor.optimizer": {"lr": 1e-3, "schedule": "linear", "decay_steps": 5}, "algorithm.updates_per_step": 2}
    for steps in (2, 3):
        run = runs.train(tmp_path, runs.replay_settings(tiny(), rollouts, steps), decay)
    assert runs.metrics(run)[2]["actor/lr"] == pytest.approx(0.6e-3)


def test_the_routers_bias_reaches_a_bfloat16_sampler_unrounded(tmp_path, forked, monkeypatch):
    model = tiny_models.build(
        "deepseek_v3", num_hidden_layers=2, n_routed_experts=2, n_group=1, topk_group=1, num_experts_per_tok=1
    )
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias := torch.tensor([1.0, 1.001]))
    model.save_pretrained(tmp_path / "model")
    tiny_models.save_tokenizer(tmp_path / "model")
    found, load_weights = [], RolloutEngine.load_weights

    def load_and_look(engine, version):
        load_weights(engine, version)
        found.extend(engine.sampler.workers.run(router_bias_and_choice))

    monkeypatch.setattr(RolloutEngine, "load_weights", load_and_look)
    pool = {"model.dtype": "bfloat16", "cluster.devices": 2, "rollout.devices": 1}
    runs.train(tmp_path / "run", runs.sampling_settings(tmp_path / "model", 1), pool)
    assert found == [(bias.tolist(), [False, True])]


def train_on_vllm_ascend(folder, model, settings=()):
    """With so few sequences at a time, every prefill is above the engine's small-batch limit."""
    rollout = {
        "engine": "vllm",
        "prompts_per_step": 1,
        "samples_per_prompt": 4,
        "max_new_tokens": 6,
        "max_sequences": 4,
    }
    with vllm_double.installed():
        run = runs.train(folder, runs.sampling_settings(model), {"rollout": rollout}, dict(settings))
    return runs.metrics(run)


# With experts as wide as the model, a transposed weight still has the right shape.
@pytest.mark.parametrize(("expert_size", "interval"), [(40, 1), (24, 2), (24, 1)])
@pytest.mark.slow_after(2)
def test_waking_on_ascend_leaves_the_experts_and_their_table_as_they_were(tmp_path, tiny, expert_size, interval):
    model = tiny("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=expert_size)
    # Between syncs the engine keeps its weights, which are then the trainer's only if those stand still.
    settings = {"rollout.sync.interval": interval, "actor.optimizer.lr": 1e-2 if interval == 1 else 1e-12}
    rows = train_on_vllm_ascend(tmp_path, model, settings)
    assert len(rows) == 2 and all(1 <= row["token_mult_prob_error"] < 1.0001 for row in rows)


def test_a_prefix_cache_that_cannot_be_reset_stops_the_run(tmp_path, tiny, monkeypatch):
    """vLLM declines while any request holds a block."""
    load_weights = VllmSampler.load_weights

    def with_a_stray_request(sampler, *arguments):
        sampler.replica.submit([Request(0, np.arange(3), 1, SamplingSettings(1, frozenset()), (0,), 1)])
        load_weights(sampler, *arguments)

    monkeypatch.setattr(VllmSampler, "load_weights", with_a_stray_request)
    with pytest.raises(RunError, match="could not reset its prefix cache"):
        train_on_vllm_ascend(tmp_path, tiny(num_hidden_layers=1))


@pytest.mark.skipif(not version("megatron-core").startswith("0.16"), reason="later releases import Triton")
def test_a_driver_needs_no_triton_transformer_engine_or_vllm(tmp_path, tiny):
    script = "import sys; sys.modules.update(dict.fromkeys(['triton', 'transformer_engine', 'apex', 'vllm']));"
    script += "from mindrl.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "convert", tiny(), tmp_path / "result", "--tp=2", "--verify"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "logits" in result.stdout, result.stderr
