"""Sets that are tokenised as they are needed, or beforehand by `mindrl prepare`."""

import pytest

import mindrl
from mindrl import InputError
from mindrl.cli import main
from mindrl.data import prompts
from mindrl.data.tokenizer import Tokenizer
from tests.support import runs

SAVE = {"run.save_rollouts": True}


@pytest.fixture
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(prompts, "_MOST_EAGER_ROWS", 4)
    monkeypatch.setattr(prompts, "_SAMPLED", 2)


def write_rows(path, count=16, **changed):
    return runs.write_jsonl(
        path, [changed.get(f"row{n}", {"prompt": f"{n} + 1", "answer": f"00{n}"}) for n in range(count)]
    )


def prompts_of(run):
    return [row["prompt"] for path in sorted(run.glob("rollouts/*")) for row in runs.read_jsonl(path)[::4]]


def test_of_a_large_set_only_a_sample_and_what_is_needed_are_tokenised(tmp_path, tiny, monkeypatch):
    counts, usual = [], Tokenizer.prompts
    monkeypatch.setattr(
        Tokenizer, "prompts", lambda self, rows, data: counts.append(len(rows)) or usual(self, rows, data)
    )
    runs.train(
        tmp_path / "run", runs.sampling_settings(tiny()), {"data.train": write_rows(tmp_path / "a.jsonl", 10**5)}
    )
    assert 1000 + 6 <= sum(counts) <= 1000 + 12


def test_it_gives_the_same_run(tmp_path, tiny, request):
    settings = runs.sampling_settings(tiny(), 3), {"data.train": write_rows(tmp_path / "a.jsonl", 8)}
    expected = runs.train(tmp_path / "at once", *settings)
    request.getfixturevalue("small_counts_as_large")
    found = runs.train(tmp_path / "lazily", *settings)
    runs.assert_bit_equal(runs.tensors(found / "hf"), runs.tensors(expected / "hf"))
    assert [row["data/overlong_prompts"] for row in runs.metrics(found)] == [0, 0, 0]


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_overlong_prompts_are_counted_and_a_resumed_run_goes_on_after_them(tmp_path, tiny, request, lazily, overlong):
    if lazily:
        request.getfixturevalue("small_counts_as_large")
    long = {"prompt": "9" * 30}
    data = {"train": write_rows(tmp_path / "a.jsonl", row1=long, row2=long), "shuffle": False, "max_prompt_tokens": 20}
    for steps in (1, 2):
        run = runs.train(
            tmp_path / "run",
            runs.sampling_settings(tiny(), steps),
            {"data": data | {"overlong_prompts": overlong}},
            SAVE,
        )
    later = [f"{n} + 1" for n in range(3, 8)]
    assert prompts_of(run) == ["0 + 1", *(later if overlong == "drop" else ["9" * 30] * 2 + later[:3])]
    assert max(len(row["prompt_ids"]) for row in runs.read_jsonl(run / "rollouts/step_0000001.jsonl")) <= 20
    if lazily:
        assert [row["data/overlong_prompts"] for row in runs.metrics(run)] == [2, 0]
    else:
        assert " 2 of 16 prompts, which exceed 20 tokens" in (run / "train.log").read_text()


def test_a_wrong_row_met_late_loses_nothing_and_a_rehearsal_finds_it_first(tmp_path, tiny, small_counts_as_large):
    path = write_rows(tmp_path / "a.jsonl", row7={"text": "a"})
    settings = {**runs.sampling_settings(tiny(), 3), "data.train": path, "data.shuffle": False, "cluster.device": "cpu"}
    with pytest.raises(InputError, match=r"a\.jsonl:8 has no value for 'prompt'[^;]*; see data.prompt_key$"):
        mindrl.rehearse(runs.EMPTY_RECIPE, **settings, **{"run.dir": tmp_path / "first"})
    with pytest.raises(InputError, match=r"a\.jsonl:8 has no value .* step 2 is saved"):
        runs.train(tmp_path / "run", settings)
    write_rows(path)
    runs.assert_same_results(runs.train(tmp_path / "run", settings), runs.train(tmp_path / "whole", settings))
    assert "resuming from" in (tmp_path / "run/train.log").read_text()


def test_prepared_data_trains_as_its_source_does(tmp_path, tiny, capsys):
    rows = [{"question": f"{n} + 1", "answer": f"00{n}", "data_source": "sums", "more": {"a": 1}} for n in range(10)]
    source, prefix = runs.write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "new/sums"
    worded = {"data.train": source, "data.system_prompt": "be"}
    command = ["prepare", *runs.as_arguments(tmp_path, {"model.path": tiny()}, worded), f"--output={prefix}"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 2, 0]
    assert "not plain text: more" in (error := capsys.readouterr().err) and "pass --overwrite" in error

    from megatron.core.datasets.indexed_dataset import IndexedDataset

    labels = IndexedDataset(f"{prefix}_packed_labels_document")
    assert labels[7].tolist() == [5, 5, 12]
    verifiers = [{"name": f"{runs.REWARDS}:digits", "sources": ["sums"]}, "exact_match"]
    common = runs.sampling_settings(tiny()), {"data.split": [8, 2], "reward.verifiers": verifiers}, SAVE
    found, expected = (
        runs.train(tmp_path / "a", *common, {"data.train": prefix}),
        runs.train(tmp_path / "b", *common, worded),
    )
    runs.assert_same_results(found, expected)
    assert prompts_of(found) == prompts_of(expected) and "eval/accuracy" in runs.metrics(found)[0]


@pytest.mark.parametrize(
    ("answer", "message"), [("Ω", "turns the answer 'Ω' into"), (["1", "2"], "only an answer that")]
)
def test_an_answer_that_tokens_cannot_hold_is_refused_and_nothing_is_left(tmp_path, tiny, answer, message):
    source = write_rows(tmp_path / "a.jsonl", row9={"prompt": "a", "answer": answer})
    with pytest.raises(InputError, match=f"a.jsonl:10: .*{message}"):
        mindrl.prepare(runs.EMPTY_RECIPE, tmp_path / "out/set", model={"path": tiny()}, data={"train": source})
    assert not list((tmp_path / "out").iterdir())
