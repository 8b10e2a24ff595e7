import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from mindrl import InputError, RunError
from mindrl.config.schema import Reward
from mindrl.data.sample import Prompt, Sample
from mindrl.reporting.console import to_console
from mindrl.reporting.metrics import verifier_metrics
from mindrl.rewards.names import VERIFIERS
from mindrl.rewards.pool import VerifierPool
from mindrl.rewards.scorer import Scorer, shaped_reward
from mindrl.user_code import find_function
from tests.support.runs import REWARDS


@pytest.fixture
def scorer():
    with ExitStack() as stack:
        stack.enter_context(to_console())

        def make(*verifiers, **options):
            settings = Reward(verifiers=list(verifiers), **options)
            functions = [find_function("reward.verifiers", entry.name, VERIFIERS) for entry in settings.verifiers]
            return Scorer(settings, stack.enter_context(closing(VerifierPool(functions, settings))))

        yield make


def sample(text="", answer="1/3", length=2, finish="stop", **row):
    prompt = Prompt(np.zeros(1), "Why?", answer, row, "data.jsonl:7")
    return Sample(3, prompt.ids, np.zeros(length), finish, prompt=prompt, text=text)


def score(scorer, *samples):
    scorer.check([one.prompt for one in samples], has_other_reward=False)
    scorer.finish(samples, [scorer.submit(one, 10) for one in samples], None)
    return [one.score for one in samples]


def test_math_works_from_another_thread(scorer):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(score, scorer("math"), sample("1/3"), sample("1/4")).result() == [1, 0]


def test_failures_are_counted_and_shown_and_the_next_answer_is_graded(scorer, capsys):
    samples = [sample(text) for text in ("hang", "fine", "crash", "fine", "raise", "fine")]
    assert score(scorer(f"{REWARDS}:scripted", timeout=1.0), *samples) == [0, 1, 0, 1, 0, 1]
    assert verifier_metrics(samples, "reward") == {
        "reward/errors": 2,
        "reward/timeouts": 1,
        "reward/scripted/score": 0.5,
    }
    shown = capsys.readouterr().err
    assert "1 timeout(s) in 6 samples" in shown and "data.jsonl:7): its process ended with code 7" in shown


def test_a_late_process_is_really_ended(scorer):
    grader = scorer(f"{REWARDS}:scripted", timeout=0.5, workers=1)
    process = psutil.Process(grader.pool.processes[0].process.pid)
    score(grader, sample("hang"))
    assert not process.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_memory_is_capped(scorer, capsys):
    assert score(scorer(f"{REWARDS}:scripted", memory_mb=200), sample("hog"), sample("fine")) == [0, 1]
    assert "MemoryError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["It is 9^9^9^9", r"\boxed{9^{9^{9^9}}}", "\\boxed{" + "(" * 2**20], ids=["power", "latex", "brackets"]
)
def test_a_monstrous_answer_costs_one_time_limit_at_most(scorer, text):
    samples = sample(text), sample("1/3")
    assert score(scorer("math", timeout=2.0), *samples) == [0, 1]
    assert samples[0].details["timeouts"] + samples[0].details["errors"] <= 1


@pytest.mark.parametrize("text", ["nan", "none", "list", "no score", "text"])
def test_what_is_not_a_reward_names_its_function_and_sample(scorer, text):
    with pytest.raises(RunError, match=r"rewards.py:scripted, on sample 1 \(group 3, data.jsonl:7\), returned"):
        score(scorer(f"{REWARDS}:scripted"), sample("fine"), sample(text))


def test_a_verifier_that_always_raises_stops_the_run(scorer):
    with pytest.raises(RunError, match="KeyError: 'oops'"):
        score(scorer(f"{REWARDS}:scripted"), sample("raise"), sample("raise"))


def test_weights_options_extras_routing_and_verls_signature(scorer):
    grader = scorer(
        {"name": "tests.support.rewards:with_extras", "weight": 0.5, "options": {"bonus": 2}},
        {"name": f"{REWARDS}:compute_score", "sources": ["sums"]},
    )
    routed = sample("1/3", worth=4, data_source="sums", extra_info={"weight": 10})
    samples = routed, sample(worth=0, data_source="other")
    assert score(grader, *samples) == [13, 1]
    assert verifier_metrics(samples, "r") == {
        "r/errors": 0,
        "r/timeouts": 0,
        "r/with_extras/score": 4,
        "r/with_extras/answer_length": 3,
        "r/compute_score/score": 10,
    }


@pytest.mark.parametrize(
    ("verifier", "message"),
    [
        ("maths", "did you mean math"),
        ("absent.py:score", "absent.py does not exist"),
        ("absent_module:score", "No module named"),
        (f"{REWARDS}:digit", "did you mean digits"),
        (f"{REWARDS}:wrong_argument", "takes 'completion'"),
        ({"name": "length", "options": {"goal": 3}}, "does not take the option 'goal'"),
        ({"name": "length", "sources": ["sums"]}, "data.jsonl:7: no entry .* has None among its sources"),
        ("exact_match", "data.jsonl:7 has no answer"),
    ],
)
def test_a_wrong_verifier_is_refused(scorer, verifier, message):
    with pytest.raises(InputError, match=message):
        score(scorer(verifier), sample(answer=None))


@pytest.mark.parametrize(
    ("settings", "rewards"),
    [
        ({}, [1, 1, 1]),
        ({"truncated_reward": "zero"}, [1, 1, 0]),
        ({"truncated_reward": "soft", "overlong_buffer": 4}, [1, 0.5, 0]),
        ({"truncated_reward": "soft", "overlong_penalty": 3.0}, [1, 1, -2]),
        ({"missing_eos_penalty": 0.25}, [1, 1, 0.75]),
    ],
)
def test_length_shaping(settings, rewards):
    samples = [sample(length=6), sample(length=8), sample(length=10, finish="length")]
    for one in samples:
        one.score = 1.0
    assert [shaped_reward(one, Reward(**settings), 10) for one in samples] == rewards
