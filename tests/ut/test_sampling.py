from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import torch

import mindrl
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_config import read_model_config
from mindrl.cluster.probe import checkpoint_logits
from mindrl.config.schema import Parallel, RoleConfig
from mindrl.models.network import Network
from mindrl.protocol.requests import Request, SamplingSettings
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.protocol.specs import EngineSpec, NativeSamplerSpec, Weights
from mindrl.sampling.native.scheduler import Scheduler
from patches import get_device
from tests.support import plain_rl, runs, tiny_models
from tests.support.forked_cluster import ForkedGroup

SAVE = {"run.save_rollouts": True}


def saved(run, step=1):
    return runs.read_jsonl(run / "rollouts" / f"step_{step:07d}.jsonl")


@pytest.fixture
def passes(monkeypatch):
    """The streams of the sampler's forward passes."""
    streams, logits = [], Network.logits
    monkeypatch.setattr(
        Network, "logits", lambda self, stream, rows: streams.append(stream) or logits(self, stream, rows)
    )
    return streams


@pytest.fixture
def preempted(monkeypatch):
    """The tokens that each preempted sequence had drawn."""
    drawn, preempt = [], Scheduler.preempt
    monkeypatch.setattr(
        Scheduler, "preempt", lambda self: drawn.append(len(self.running[-1].logprobs)) or preempt(self)
    )
    return drawn


def computed(passes):
    return sum(len(stream.tokens) for stream in passes)


def distinct_inputs(rows):
    """The nodes of the samples' prefix tree. A last token is only ever drawn."""
    sequences = [tuple(row["prompt_ids"] + row["response_ids"])[:-1] for row in rows]
    return len({sequence[: end + 1] for sequence in sequences for end in range(len(sequence))})


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.slow_after(4)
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


@pytest.mark.slow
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


def test_samples_depend_on_the_seed_and_not_on_batching(tmp_path, tiny, passes):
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
    assert sum(len(stream.tokens) for stream in passes if stream.is_decoding) == len(unfinished)
    assert len(unfinished) < sum(map(len, together)) - 24
    long = [response for response in together if len(response) > 3]  # short ones may agree by chance
    assert len(set(long)) == len(long) > 12
    assert not set(long) & set(responses("other seed", **{"run.seed": 1}))
    assert responses("one at a time", **{"rollout.max_sequences": 1, "actor.max_tokens_per_micro_batch": 1}) == together
    assert responses("in turns", **{"rollout.max_sequences": 6}) == together

    decodes = [len(stream.tokens) for stream in passes if stream.is_decoding]
    assert sum(len(stream.last_rows) for stream in passes if not stream.is_decoding) == 6  # each prompt once
    assert sum(decodes) <= sum(map(len, together)) - 24
    assert max(decodes) == 6 and any(later > earlier > 1 for earlier, later in pairwise(decodes))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_prefix_of_all_prompts_is_computed_once(tmp_path, tiny, passes, family):
    # The groups are admitted one after another, and so find the prefix in the cache.
    few_shot = {"data.system_prompt": "1 + 2 = 3. " * 9, "rollout.max_sequences": 4, "rollout.temperature": 0.3}
    run = runs.train(tmp_path, runs.sampling_settings(tiny(family), 1), few_shot, SAVE, {"cluster.cpu_gemm": "packed"})
    assert computed(passes) == distinct_inputs(saved(run)) and sum(not one.is_decoding for one in passes) == 3
    model = tiny_models.load(tiny(family))
    for row in saved(run):
        assert row["logprobs"] == pytest.approx(plain_rl.scores(model, row, 0.3)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3", "megatron"), ("deepseek_v3", "megatron"), ("llama", "fsdp2")]
)
def test_a_conversation_of_four_turns_computes_each_token_once(tmp_path, tiny, passes, monkeypatch, family, backend):
    from mindrl.training.fsdp.network import TransformersNetwork

    logits = TransformersNetwork.logits
    monkeypatch.setattr(
        TransformersNetwork,
        "logits",
        lambda self, stream, rows: passes.extend([stream] * hasattr(stream, "caches")) or logits(self, stream, rows),
    )
    environment = {"name": f"{runs.ROOT}/tests/support/environments.py:Echo", "options": {"turns": 4}}
    turns = {
        "rollout.stop_token_ids": list(range(50, 61)),
        "rollout.max_new_tokens": 200,
        "rollout.environment": environment,
    }
    # More conversations than the batch holds, so that their pages lie idle between turns.
    settings = {"actor.backend": backend, "rollout.max_sequences": 5}
    run = runs.train(tmp_path, runs.sampling_settings(tiny(family), 1), turns, SAVE, settings)
    rows = saved(run)
    assert (
        runs.metrics(run)[0]["reward/environment/turns"] == 4 and runs.metrics(run)[0]["token_mult_prob_error"] < 1.001
    )
    # A request always computes its last token, for the logits; and samples of separate requests do not share a row.
    prompts = distinct_inputs([{**row, "response_ids": []} for row in rows])
    assert distinct_inputs(rows) <= computed(passes) <= prompts + sum(len(row["response_ids"]) for row in rows)


# Room for one whole sequence of the 24, and prefills in several chunks.
TIGHT = {
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 12, "max_new_tokens": 40, "kv_cache_tokens": 80},
    "actor.max_tokens_per_micro_batch": 15,
}


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.slow_after(1)
def test_a_preempted_sequence_keeps_its_tokens_and_agrees_with_the_trainer(tmp_path, tiny, preempted, family):
    settings = runs.sampling_settings(tiny(family, num_hidden_layers=2), 1), SAVE, TIGHT
    roomy = runs.train(tmp_path / "roomy", *settings, {"rollout.kv_cache_tokens": "auto"})
    assert not preempted
    tight = runs.train(tmp_path / "tight", *settings)
    assert len(preempted) > 3 and max(preempted) > 4
    assert [row["response_ids"] for row in saved(tight)] == [row["response_ids"] for row in saved(roomy)]
    assert runs.metrics(tight)[0]["token_mult_prob_error"] < 1.001


def test_a_run_that_preempts_and_evaluates_resumes_bit_for_bit(tmp_path, tiny, preempted):
    # An evaluation leaves its system prompt in the cache, where a resumed run would not find it.
    evaluation = {
        "data.eval": "builtin:sums",
        "eval.max_prompts": 3,
        "run.eval_interval": 1,
        "data.system_prompt": "be brief",
    }
    settings = runs.sampling_settings(tiny(num_hidden_layers=1), 3), TIGHT, evaluation, {"cluster.cpu_gemm": "default"}
    runs.train(tmp_path / "resumed", *settings, {"run.steps": 1})
    runs.assert_same_results(runs.train(tmp_path / "resumed", *settings), runs.train(tmp_path / "unbroken", *settings))
    assert preempted


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_sequence_that_outgrows_the_cache_is_named(tmp_path, tiny, tokens):
    small = {**TIGHT, "rollout.kv_cache_tokens": tokens}
    with pytest.raises(mindrl.RunError, match=r"does not fit the KV cache.*raise rollout\.kv_cache_tokens"):
        runs.train(tmp_path, runs.sampling_settings(tiny(), 1), small)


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


def _a_rank(worker, model):
    worker.add_engine(
        "actor",
        EngineSpec(
            RoleConfig(), read_model_config(model), Weights(str(model), read_model_config(model)), "float32", False, 1.0
        ),
    )
    worker.add_native_sampler("actor", NativeSamplerSpec(64, 4096, 512, 64, False, False))
    return worker.engines[NATIVE_SAMPLER]


def _together_and_alone(worker, model, requests):
    sampler = _a_rank(worker, model)

    def drawn(some):
        sampler.start_sampling(some)
        with sampler.changed:  # no call drives it meanwhile
            assert sampler.changed.wait_for(lambda: not sampler.is_looping, timeout=60)
        found = {(one.group, one.position): one.ids.tolist() for one in sampler.sample()}
        sampler.sleep()
        return found

    return drawn(requests), {key: ids for one in requests for key, ids in drawn([one]).items()}


def test_a_replica_runs_by_itself_and_each_request_has_its_own_settings(tiny):
    settings = [
        SamplingSettings(9, frozenset()),
        SamplingSettings(6, frozenset(), temperature=0.0),
        SamplingSettings(7, frozenset(), top_k=1),
        SamplingSettings(9, frozenset(), temperature=0.5, top_p=0.6),
        SamplingSettings(9, frozenset(range(200)), min_p=0.3),
    ]
    requests = [
        Request(group, np.arange(5, 12), 3, one, (0,), one.max_new_tokens) for group, one in enumerate(settings)
    ]
    with closing(ForkedGroup(1, Parallel(), get_device("cpu"))) as rank:
        ((together, alone),) = rank.run(_together_and_alone, tiny(), requests)
    assert together == alone and len(together) == 15
    assert together[1, 0] == together[1, 2] == together[2, 1][:6] and together[0, 0] != together[3, 0]
    assert len(together[4, 0]) < len(together[0, 0]) == 9
