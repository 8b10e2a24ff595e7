import math
from itertools import pairwise

import pytest
import torch

import mindrl
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_config import read_model_config
from mindrl.cluster.probe import checkpoint_logits
from mindrl.rollout.requests import SamplingSettings
from mindrl.rollout.sampling import _nucleus, draw_tokens
from tests.support import plain_rl, runs, tiny_models

SAVE = {"run.save_rollouts": True}


def saved(run, step=1):
    return runs.read_jsonl(run / "rollouts" / f"step_{step:07d}.jsonl")


@pytest.mark.parametrize(
    ("filters", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_in_proportion(filters, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(2001, 4)
    tokens, _ = draw_tokens(logits, torch.linspace(0, 1, 2001), SamplingSettings(1, frozenset(), **filters))
    found = (tokens.bincount(minlength=4) / 2001).tolist()
    assert found == pytest.approx(shares, abs=1e-3) and [share == 0 for share in found] == [
        share == 0 for share in shares
    ]


def test_logprobs_are_after_temperature_and_before_filters():
    settings = SamplingSettings(1, frozenset(), temperature=0.5, top_k=1)
    _, logprobs = draw_tokens(torch.tensor([[0, math.log(2)]]), torch.tensor([0.0]), settings)
    assert float(logprobs) == pytest.approx(math.log(0.8))


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_greedy_tokens_equal_transformers(tmp_path, tiny, family):
    greedy = {"rollout.temperature": 0.0, "rollout.samples_per_prompt": 1, "rollout.max_new_tokens": 80}
    run, model = (
        runs.train(tmp_path, runs.sampling_settings(tiny(family), 1), greedy, SAVE),
        tiny_models.load(tiny(family)),
    )
    for row in saved(run):
        prompt = torch.tensor([row["prompt_ids"]])
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=80)
        assert row["response_ids"] == expected[0, prompt.shape[1] :].tolist()
        assert row["logprobs"] == pytest.approx(plain_rl.scores(model, row)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0.1}, {"temperature": 2.0, "top_k": 5}, {"top_p": 0.5, "min_p": 0.1}]
)
def test_the_trainer_agrees_with_the_sampler_after_updates(tmp_path, tiny, filters):
    filters = {f"rollout.{key}": value for key, value in filters.items()}
    run = runs.train(tmp_path, runs.sampling_settings(tiny("deepseek_v3"), 3), filters, {"algorithm.entropy_coef": 0.1})
    assert all(1 <= row["token_mult_prob_error"] < 1.001 for row in runs.metrics(run))


def test_logprobs_of_the_real_model(tmp_path):
    filters = {"rollout.temperature": 0.7, "rollout.top_k": 50, "rollout.top_p": 0.9, "rollout.prompts_per_step": 2}
    run = mindrl.train("quickstart", **filters, **SAVE, **{"run.dir": tmp_path, "run.steps": 1, "data.eval": None})
    model = tiny_models.load(runs.SMOLLM)
    with torch.no_grad():
        for row in saved(run):
            assert row["logprobs"] == pytest.approx(plain_rl.scores(model, row, 0.7)[0].tolist(), abs=1e-4)
    assert runs.metrics(run)[0]["token_mult_prob_error"] < 1.001

    tokens = torch.tensor(row["prompt_ids"] + row["response_ids"])
    trained = checkpoint_logits(open_checkpoint(run / "hf", read_model_config(run / "hf")), tokens).log_softmax(1)
    with torch.no_grad():
        expected = tiny_models.load(run / "hf")(tokens[None]).logits[0].log_softmax(1)
    assert (trained - expected)[torch.arange(len(tokens) - 1), tokens[1:]].abs().max() < 1e-4


def test_every_declared_stop_id_ends_a_response(tmp_path, tiny):
    long = {"rollout.max_new_tokens": 30, "rollout.samples_per_prompt": 40, "rollout.stop_token_ids": [9]}
    rows = saved(runs.train(tmp_path, runs.sampling_settings(tiny(), 1), long, SAVE))
    stops = {tiny_models.EOS, tiny_models.END_OF_TURN, 9}
    assert {row["response_ids"][-1] for row in rows if row["finish"] == "stop"} == stops
    assert {len(row["response_ids"]) for row in rows if row["finish"] == "length"} == {30}
    assert not any(stops & set(row["response_ids"][:-1]) or "<end>" in row["response"] for row in rows)


def test_samples_depend_on_the_seed_and_not_on_batching(tmp_path, tiny, monkeypatch):
    from mindrl.models.network import Network

    passes, logits = [], Network.logits
    monkeypatch.setattr(
        Network, "logits", lambda self, stream, rows: passes.append(stream) or logits(self, stream, rows)
    )

    def responses(name, **settings):
        passes.clear()
        larger = {
            "rollout.max_new_tokens": 40,
            "rollout.prompts_per_step": 6,
            "data.shuffle": False,
            "rollout.stop_token_ids": [8, 9, 10],
        }
        run = runs.train(tmp_path / name, runs.sampling_settings(tiny(), 1), larger, SAVE, settings)
        return [tuple(row["response_ids"]) for row in saved(run)]

    together = responses("together")
    # No finished sequence is computed, and those that are equal so far are computed once.
    unfinished = {(index // 4, one[:end]) for index, one in enumerate(together) for end in range(1, len(one))}
    assert sum(len(stream.tokens) for stream in passes if stream.reads_cache) == len(unfinished)
    assert len(unfinished) < sum(map(len, together)) - 24
    long = [response for response in together if len(response) > 3]  # short ones may agree by chance
    assert len(set(long)) == len(long) > 12
    assert not set(long) & set(responses("other seed", **{"run.seed": 1}))
    assert responses("one at a time", **{"rollout.max_sequences": 1, "actor.max_tokens_per_micro_batch": 1}) == together
    assert responses("in turns", **{"rollout.max_sequences": 6}) == together

    decodes = [len(stream.tokens) for stream in passes if stream.reads_cache]
    assert sum(len(stream.last_rows) for stream in passes if not stream.reads_cache) == 6  # each prompt once
    assert sum(decodes) <= sum(map(len, together)) - 24
    assert max(decodes) == 6 and any(later > earlier > 1 for earlier, later in pairwise(decodes))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_prefix_of_all_prompts_is_stored_once(tmp_path, tiny, monkeypatch, family):
    from mindrl.rollout.kv_cache import KVCache

    caches, choose = [], KVCache.choose_prefix
    monkeypatch.setattr(KVCache, "choose_prefix", lambda self, prompts: caches.append(self) or choose(self, prompts))
    few_shot = {"data.system_prompt": "1 + 2 = 3. " * 9, "rollout.max_sequences": 5, "rollout.temperature": 0.3}
    run = runs.train(tmp_path, runs.sampling_settings(tiny(family), 1), few_shot, SAVE, {"cluster.cpu_gemm": "packed"})
    assert len(caches[0].prefix_ids) > 100 and caches[0].prompts.length < 20
    model = tiny_models.load(tiny(family))
    for row in saved(run):
        assert row["logprobs"] == pytest.approx(plain_rl.scores(model, row, 0.3)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_top_p_keeps_what_a_sort_would(seed):
    torch.manual_seed(seed)
    logits, top_p = torch.randn(9, 3000) * 2 ** (seed - 2), [0.3, 0.9, 0.97][seed % 3]
    logits[:, :5] = -torch.inf
    ranked, order = logits.double().softmax(1).sort(descending=True)
    expected = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, order, ranked.cumsum(1) - ranked < top_p)
    assert torch.equal(_nucleus(logits.log_softmax(1), logits.softmax(1), top_p), expected)


def test_logits_that_are_not_finite_stop_the_run(tmp_path, tiny):
    model = tiny_models.build("llama")
    model.model.norm.weight.detach()[0] = torch.nan
    model.save_pretrained(tmp_path / "model")
    tiny_models.save_tokenizer(tmp_path / "model")
    with pytest.raises(mindrl.RunError, match="logits are not finite"):
        runs.train(tmp_path / "run", runs.sampling_settings(tmp_path / "model"), {"rollout.top_p": 0.9})


def test_replaying_saved_rollouts_repeats_the_run(tmp_path, tiny):
    sampled = runs.train(tmp_path / "sampled", runs.sampling_settings(tiny()), SAVE)
    replay = runs.replay_settings(tiny(), sampled / "rollouts", 2)
    replayed = runs.train(tmp_path / "replayed", replay, {"actor.optimizer.lr": 1e-3})
    runs.assert_bit_equal(runs.tensors(replayed / "hf"), runs.tensors(sampled / "hf"))
    for key in ("actor/loss", "reward/mean", "token_mult_prob_error"):
        assert [row[key] for row in runs.metrics(replayed)] == [row[key] for row in runs.metrics(sampled)]
