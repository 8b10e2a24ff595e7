"""Faults that users of other RL trainers have met, where no test of a feature covers them."""

import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from mindrl import RunError
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.vllm.sampler import VllmSampler
from tests.support import plain_rl, runs, tiny_models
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


class AscendEngine:
    """As vllm-ascend: it computes with transposed experts, and on waking turns them again into new parameters."""

    def __init__(self, shape):
        self.model, self.resets = torch.nn.Module(), True
        self.model.experts = torch.nn.Parameter(torch.zeros(shape).mT.contiguous())
        self.model.experts.weight_loader = lambda parameter, tensor: parameter.data.copy_(tensor.mT)

    def sleep(self, level):
        if level == 2:
            self.model.experts.data.fill_(torch.nan)

    def wake_up(self, tags):
        if "weights" in tags:
            self.model.experts = torch.nn.Parameter(self.model.experts.mT)

    def reset_prefix_cache(self):
        return self.resets

    def reload(self, buckets):
        self.model.experts.weight_loader(self.model.experts, next(buckets)["experts"])


def sampler_over(engine):
    sampler = object.__new__(VllmSampler)
    device, config = SimpleNamespace(api=SimpleNamespace(empty_cache=lambda: None)), SimpleNamespace()
    vars(sampler).update(
        engine=engine, model=engine.model, device=device, config=config, sleeping=set(), _reload=engine.reload
    )
    return sampler


@pytest.mark.parametrize("shape", [(2, 3, 3), (2, 3, 5)])
def test_waking_on_ascend_leaves_the_experts_as_they_were(shape):
    sampler = sampler_over(engine := AscendEngine(shape))
    for version_number, syncs in enumerate((True, True, False)):
        sampler.config.keeps_weights_asleep = not syncs
        sampler.sleep()
        if syncs:
            sampler.load_weights(iter([{"experts": (weights := torch.randn(shape))}]), version_number, "merged")
        sampler.wake()
        assert torch.equal(engine.model.experts, weights.mT)


def test_a_prefix_cache_that_cannot_be_reset_stops_the_run():
    (engine := AscendEngine((1, 2, 2))).resets = False
    with pytest.raises(RunError, match="could not reset its prefix cache"):
        sampler_over(engine).load_weights(iter([{"experts": torch.ones(1, 2, 2)}]), 1, "merged")


@pytest.mark.skipif(not version("megatron-core").startswith("0.16"), reason="later releases import Triton")
def test_a_driver_needs_no_triton_transformer_engine_or_vllm(tmp_path, tiny):
    script = "import sys; sys.modules.update(dict.fromkeys(['triton', 'transformer_engine', 'apex', 'vllm']));"
    script += "from mindrl.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "convert", tiny(), tmp_path / "result", "--tp=2", "--verify"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "logits" in result.stdout, result.stderr
