"""Whole runs: what is trained on when verifiers fail, and what is saved to explain each reward."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import transformers

import mindrl
from mindrl.stages.loop import Loop
from tests.support import runs
from tests.support.runs import REWARDS, metrics, read_jsonl, sampling_settings, train, write_jsonl

FLAKY = {"reward.verifiers": [f"{REWARDS}:fails_on_some", {"name": "length", "weight": 0.5}], "reward.workers": 1}


def rows(path, count=6, **fields):
    sources = ("openai/gsm8k", "my | set")
    made = [{"prompt": f"{n}+1", "answer": n + 1, "data_source": sources[n % 2], **fields} for n in range(count)]
    return write_jsonl(path, made)


def test_ungraded_samples_are_left_out_and_each_reward_is_explained(tmp_path, tiny):
    data = rows(tmp_path / "rows.jsonl")
    settings = {"data.train": data, "run.save_rollouts": True, "rollout.samples_per_prompt": 6}
    averaged = {"algorithm.loss_aggregation": "seq-mean-token-mean", **runs.keep_gradient()}
    run = train(tmp_path / "run", sampling_settings(tiny(), 1), FLAKY, settings, averaged)
    saved = read_jsonl(run / "rollouts/step_0000001.jsonl")
    failed = [row for row in saved if sum(row["response"].encode()) % 100 < 25]
    kept = [row for row in saved if row not in failed]
    assert failed and all("the judge is away" in row["failure"] and "advantage" not in row for row in failed)
    for row in kept:
        group = [other["reward"] for other in kept if other["group"] == row["group"]]
        assert row["advantage"] == pytest.approx((row["reward"] - np.mean(group)) / (np.std(group, ddof=1) + 1e-6))
        assert row["reward"] == pytest.approx(row["scores"]["fails_on_some"] + 0.5 * row["scores"]["length"])
        assert row["extracted"] == row["response"][:3]
        assert row["origin"] == f"{data}:{row['answer']}" and row["prompt"] == f"{int(row['answer']) - 1}+1"
    step = metrics(run)[0]
    assert step["reward/ungraded"] == len(failed)
    assert step["reward/mean"] == pytest.approx(np.mean([row["reward"] for row in kept]))
    assert step["advantage/std"] == pytest.approx(np.std([row["advantage"] for row in kept]))
    best = read_jsonl(run / "samples.jsonl")[0]["best"]
    assert any(best.items() <= row.items() for row in kept) and {"answer", "advantage", "origin"} <= best.keys()

    # The update is that of a step which never had them; and a replay leaves them out too.
    for name, source in (("without", write_jsonl(tmp_path / "kept.jsonl", kept)), ("all", run / "rollouts")):
        replayed = train(tmp_path / name, runs.replay_settings(tiny(), source), averaged)
        runs.assert_close_per_tensor(runs.last_gradient(run), runs.last_gradient(replayed))


def test_ppo_with_fewer_graded_samples_than_updates(tmp_path, tiny):
    saved = runs.random_rollouts(group_sizes=(2, 2))
    saved[0]["failure"] = saved[1]["failure"] = "judge: away"
    settings = runs.replay_settings(tiny(), write_jsonl(tmp_path / "saved.jsonl", saved))
    run = train(tmp_path / "run", settings, {"stage": "ray_ppo", "algorithm.updates_per_step": 4})
    assert metrics(run)[0]["reward/ungraded"] == 2 and metrics(run)[0]["critic/grad_norm"] > 0


def test_a_verifier_that_begins_to_fail_stops_the_run_with_its_work_saved(tmp_path, tiny):
    data = rows(tmp_path / "rows.jsonl", 3, percent=0)
    write_jsonl(data, read_jsonl(data) + read_jsonl(rows(tmp_path / "later.jsonl", 3, percent=85)))
    settings = {"data.train": data, "data.shuffle": False, "run.resume": "never"}
    with pytest.raises(mindrl.RunError, match=r"failed on \d+ of 12 .*step 1 is saved.*with run.resume=auto"):
        train(tmp_path / "run", sampling_settings(tiny(), 3), FLAKY, settings)
    assert runs.read_state(tmp_path / "run")["step"] == 1


def test_a_stopped_run_that_never_resumes_says_how_to_continue(tmp_path, tiny, rollouts, monkeypatch):
    report = Loop._report
    monkeypatch.setattr(Loop, "_report", lambda *arguments: (report(*arguments), os.kill(os.getpid(), signal.SIGINT)))
    with pytest.raises(mindrl.Stopped, match=r"run again with run.resume=auto to continue"):
        train(tmp_path, runs.replay_settings(tiny(), rollouts, 2), {"run.resume": "never"})


def test_evaluations_save_their_responses_and_the_report_shows_them(tmp_path, tiny):
    (tmp_path / "judge.py").write_text(
        "def judge(response, answer):\n    return {'score': int(answer) <= 3, 'extracted': '<b>' + response}"
    )
    settings = {"data.eval": rows(tmp_path / "held.jsonl"), "eval.samples_per_prompt": 2}
    settings["reward.verifiers"] = [{"name": "length", "options": {"target": 99}}, f"{tmp_path}/judge.py:judge"]
    run = train(tmp_path / "run", sampling_settings(tiny(), 1), settings)
    expected = {"accuracy": 3 / 6, "source/openai/gsm8k/accuracy": 2 / 3, "source/my___set/pass@2": 1 / 3}
    alone = mindrl.evaluate(run / "recipe.yaml", **{"model.path": run / "hf"})
    for found in (*metrics(run), alone):
        assert {key: found[f"eval/{key}"] for key in expected} == expected
    last = read_jsonl(run / "evaluations/step_0000001.jsonl")
    assert [row["greedy"] for row in last] == [True] * 6 + [False] * 12
    assert [(row["answer"], row["correct"]) for row in last[:6]] == [(str(n), n <= 3) for n in range(1, 7)]
    assert read_jsonl(run / "eval/1/responses.jsonl") == [{**row, "step": 0} for row in last]
    assert json.loads((run / "eval/1/summary.json").read_text())["metrics"] == alone

    page = mindrl.report(run).read_text()
    for shown in ("Step 0", "mindrl eval of", "my | set", "0.667", "held.jsonl:4", "Score of judge", "Advantage"):
        assert shown in page
    assert "<td>&lt;b&gt;" in page and "<td><b>" not in page
    assert {"advantages.png", "sources.png", "verifiers.png"} <= {path.name for path in (run / "report").iterdir()}
    shutil.copytree(run / "eval", tmp_path / "only/eval")
    assert "mindrl eval of" in mindrl.report(tmp_path / "only").read_text()


@pytest.mark.parametrize("start", ["run.resume", "actor.lora.path"])
def test_eval_of_an_export_is_that_model_wherever_its_run_began(tmp_path, tiny, start):
    def responses(number):
        return [row["response"] for row in read_jsonl(second / f"eval/{number}/responses.jsonl")]

    settings = sampling_settings(tiny(), 1) | {"actor.optimizer.lr": 3e-2, "data.eval": rows(tmp_path / "held.jsonl")}
    first = train(tmp_path / "first", settings, {"actor.lora.rank": 4} if "lora" in start else {})
    began = first / "adapter" if "lora" in start else runs.last_checkpoint(first)
    second = train(tmp_path / "second", settings, {start: began, "run.steps": 2})
    trained = [row["response"] for row in read_jsonl(second / "evaluations/step_0000002.jsonl")]
    moved = shutil.copytree(second / "hf", tmp_path / "moved")
    for number, model in enumerate((second / "hf", moved), 1):
        mindrl.evaluate(second / "recipe.yaml", model={"path": model})
        assert responses(number) == trained
    mindrl.evaluate(second / "recipe.yaml")
    assert responses(3) == [row["response"] for row in read_jsonl(first / "evaluations/step_0000001.jsonl")] != trained
    for adapter in (began, second / "adapter") if "lora" in start else ():
        with pytest.raises(mindrl.InputError, match="merged in already"):
            train(tmp_path / "third", settings, {"model.path": second / "hf", start: adapter})


def test_an_environment_changes_nothing_beyond_its_episode(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), "model")
    Path("elsewhere").mkdir()
    environment = {
        "name": f"{runs.ROOT}/tests/support/environments.py:Careless",
        "options": {"elsewhere": str(tmp_path / "elsewhere"), "lives": [0.5, 0.25]},
    }
    settings = {"data.train": rows(Path("rows.jsonl"), 2, tasks=[1, 2, 3]), "reward.verifiers": []}
    settings |= {"rollout.environment": environment, "rollout.stop_token_ids": list(range(runs.VOCAB))}
    run = train("run", sampling_settings("model"), settings, {"actor.lora.rank": 2, "run.save_interval": 1})
    assert [(row["reward/mean"], row["reward/std"]) for row in metrics(run)] == [(3.25, 0)] * 2
    assert Path.cwd() == tmp_path and Path("run/hf/config.json").exists() and not list(Path("elsewhere").iterdir())


def test_verifiers_are_told_when_the_template_has_opened_the_thinking(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    (tmp_path / "told.py").write_text("def told(in_thinking):\n    return in_thinking")
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template += "{{ opening }}"
    tokenizer.save_pretrained(model)
    settings = sampling_settings(model) | {"data.eval": rows(tmp_path / "held.jsonl"), "run.dir": tmp_path / "run"}
    settings["reward.verifiers"] = [f"{tmp_path}/told.py:told"]
    for opening in ("", "<think>"):
        found = mindrl.evaluate(runs.EMPTY_RECIPE, **settings, **{"data.chat_template_kwargs": {"opening": opening}})
        assert found["eval/reward"] == bool(opening)
