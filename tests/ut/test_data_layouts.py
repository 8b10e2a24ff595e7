"""Datasets as they are published and kept: the right prompt and key, or a message that names the cause."""

import json
import logging
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindrl import InputError
from mindrl.cli import main
from mindrl.config.schema import Data
from mindrl.data.preview import log_preview
from mindrl.data.prompt_stream import PromptStream
from mindrl.data.prompts import PromptMaker
from mindrl.data.rows import read_rows
from mindrl.data.tokenizer import Tokenizer
from tests.support import runs

WORKED = "First add the two numbers, then halve the sum."


@pytest.fixture
def said(monkeypatch, caplog):
    """The log's messages."""
    messages = []
    caplog.set_level(logging.INFO, "mindrl")
    monkeypatch.setattr(logging.getLogger("mindrl"), "handle", lambda record: messages.append(record.getMessage()))
    return messages


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(line) + "\n" for line in [rows[0], *(row.values() for row in rows)]))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        runs.write_jsonl(path, rows)
    return path


def read(path, **settings):
    return [(row.prompt, row.answer) for row in read_rows(str(path), Data(**settings))]


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"solution": [WORKED], "final_answer": ["6"]}, ["6"]),
        ({"solution": WORKED + r" \boxed{6}", "Final Answer": 6}, "6"),
        ({"solution": WORKED, "finalAnswer": "6"}, "6"),
        ({"solution": WORKED, "expected_answer": "6"}, "6"),
        ({"solution": WORKED, "target": "6"}, "6"),
        ({"solution": WORKED, "gold": "6"}, "6"),
        ({"answer": WORKED, "final_answer": "6"}, "6"),
        ({"answer": "6", "final_answer": "B"}, "6"),
        ({"answer": r"$2\cdot3=6$, so $6/2=3$", "final_answer": "3"}, "3"),
        ({"answer": "x=1, y=2", "final_answer": "B"}, "x=1, y=2"),
        ({"solution": WORKED, "extracted_answer": "6"}, "6"),
        ({"answer": WORKED + "\n#### 6", "short_answer": "six"}, "6"),
        ({"solution": WORKED, "label": True}, WORKED),
        ({"solution": "6", "label": "algebra"}, "6"),
        ({"result": "6"}, None),
    ],
)
def test_the_key_is_the_final_answer_and_not_the_worked_solution(tmp_path, fields, key):
    for name in ("a.jsonl", "a.parquet"):
        assert read(save(tmp_path / name, [{"question": "q", **fields}])) == [("q", key)]


def test_a_row_with_no_final_answer_does_not_fall_back_on_its_solution(tmp_path):
    rows = [{"problem": "q", "solution": WORKED, "final_answer": key} for key in [None] * 30 + ["6"]]
    path = save(tmp_path / "a.jsonl", rows)
    assert read(path) == [("q", None)] * 30 + [("q", "6")]
    assert read(path, answer_key="solution") == [("q", WORKED)] * 31


def test_the_log_names_the_columns_and_shows_a_rendered_prompt(tmp_path, tiny, said):
    path = save(tmp_path / "a.jsonl", [{"instruction": "a", "input": "b", "solution": WORKED, "final_answer": "6"}])
    rows, tokenizer = read_rows(str(path), Data()), Tokenizer(tiny(), False)
    (prompt,) = tokenizer.prompts(rows, Data())
    log_preview("data.train", rows, prompt, tokenizer)
    assert said == [
        f"data.train: in {path}, the prompt is 'instruction' followed by any 'input', "
        "and the answer 'final_answer' (not 'solution'; see data.answer_key)",
        rf"data.train: {path}:1 is '<s>u:a\nb<end>a:', with the key '6'",
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("column", ["input", "Context"])
def test_an_instruction_comes_with_its_input(tmp_path, said, name, column):
    rows = [{"instruction": "Add.", column: value, "answer": "1"} for value in [""] * 25 + ["14 and 9", "0"]]
    assert [prompt for prompt, _ in read(save(tmp_path / name, rows))] == ["Add."] * 25 + ["Add.\n14 and 9", "Add.\n0"]
    assert not said


def test_a_part_of_the_question_that_is_left_out_is_named(tmp_path, said):
    path = save(tmp_path / "a.jsonl", [{"question": "Which?", "choices": ["red", "blue"]}])
    assert read(path) == [("Which?", None)] and "sees only 'question', and not 'choices'" in said.pop()
    save(path, [{"instruction": "Add.", "input": "14 and 9"}])
    assert read(path, prompt_key="instruction") == [("Add.", None)] and "and not 'input'" in said.pop()
    save(path, [{"question": "Red or blue?", "choices": ["Red", "blue"]}])
    assert read(path) and not said


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([user([{"type": "text", "text": "14 + "}, {"type": "input_text", "text": "9"}])], [user("14 + 9")]),
        ([user({"type": "text", "text": "14 + 9"})], [user("14 + 9")]),
        (
            [user("q"), {"role": "assistant", "content": None, "tool_calls": [call(a=1), call(b=2)]}, user("r")],
            [user("q"), {"role": "assistant", "content": "", "tool_calls": [call(a=1), call(b=2)]}, user("r")],
        ),
        (
            [user("q"), {"role": "assistant", "function_call": call(a=1)["function"]}, user("r")],
            [user("q"), {"role": "assistant", "content": "", "tool_calls": [call(a=1)]}, user("r")],
        ),
    ],
)
def test_messages_as_apis_spell_them(tmp_path, stored, expected):
    assert read(save(tmp_path / "a.jsonl", [{"messages": stored}])) == [(expected, None)]
    if "function_call" not in stored[-2:][0]:  # Arrow takes a row's fields from the first
        assert read(save(tmp_path / "a.parquet", [{"messages": stored}])) == [(expected, None)]


def test_sharegpt_conversations(tmp_path):
    turns = [("system", "s"), ("human", "q"), ("function_call", json.dumps(call(a=1)["function"]))]
    turns += [("observation", "23"), ("gpt", "So it is\n#### 23")]
    row = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    prompt = [
        {"role": "system", "content": "s"},
        user("q"),
        {"role": "assistant", "content": "", "tool_calls": [call(a=1)]},
        {"role": "tool", "content": "23"},
    ]
    assert read(save(tmp_path / "a.json", [row])) == [(prompt, "23")]
    assert read(save(tmp_path / "a.parquet", [row | {"answer": "24"}])) == [(prompt, "24")]
    with pytest.raises(InputError, match="a message from 'narrator'"):
        read(save(tmp_path / "a.json", [{"conversations": [{"from": "narrator", "value": "q"}]}]))


@pytest.mark.parametrize("arguments", [{"a": 14}, '{"a": 14}'])
@pytest.mark.parametrize("shown", ["| tojson", "+ ''"])
def test_a_tool_call_is_rendered_once_as_json_whichever_form_the_template_takes(tmp_path, tiny, arguments, shown):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    chat = [user("q"), {"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "r"}]
    rows, tokenizer = read_rows(str(save(tmp_path / "a.jsonl", [{"prompt": chat}])), Data()), Tokenizer(tiny(), False)
    tokenizer.inner.chat_template = (
        "{% for one in messages %}{{ one.content }}{% for call in one.tool_calls %}"
        "{{ call.function.arguments " + shown + " }}{% endfor %}{% endfor %}"
    )
    assert tokenizer.prompts(rows, Data())[0].ids.tolist() == tokenizer.encode(['q{"a": 14}r'])[0]


def test_rows_with_no_answer_are_refused_with_the_key_that_drops_them(tmp_path, tiny, capsys):
    path = save(tmp_path / "a.jsonl", [{"problem": "a", "answer": key} for key in ("1", "", "3")])
    settings = {"data.train": path, "reward.verifiers": ["exact_match"]}
    assert main(["train", *runs.as_arguments(tmp_path / "run", runs.sampling_settings(tiny()), settings)]) == 2
    error = capsys.readouterr().err
    assert "a.jsonl:2 has no answer" in error and "data.missing_answers=drop" in error


@pytest.mark.parametrize("answer_key", ["auto", "answer"])
def test_rows_with_no_answer_are_dropped_and_counted(tmp_path, tiny, said, monkeypatch, answer_key):
    keys = [0, "", None, " ", float("nan"), [], "None", "2"]
    path = save(tmp_path / "a.jsonl", [*({"problem": "a", "answer": key} for key in keys), {"problem": "a"}])
    data = Data(missing_answers="drop", answer_key=answer_key)
    rows, maker = read_rows(str(path), data), PromptMaker(Tokenizer(tiny(), False), data, None, 8, 64, lambda _: None)
    assert [prompt.answer for prompt in maker.for_training(rows, False)] == ["0", "None", "2"]
    assert said == [f"dropped 6 of 9 prompts, which have no answer; the first is {path}:2"]

    monkeypatch.setattr("mindrl.data.prompts._MOST_EAGER_ROWS", 4)
    monkeypatch.setattr("mindrl.data.prompts._SAMPLED", 2)
    stream = PromptStream(maker.for_training(rows, False), shuffle=False, seed=0)
    assert [prompt.answer for prompt in stream.take(3).values()] == ["0", "None", "2"] and stream.unanswered == 5


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("<image>Find x.")], "images": [{"bytes": b"\x89PNG", "path": None}]},
        {"prompt": [user("<image>Find x.")], "images": []},
        {"prompt": "Find x.", "picture": {"bytes": b"\x89PNG"}},
        {"prompt": "Find x.", "image_1": "figures/1.JPG"},
        {"prompt": "Find x.", "image": {"bytes": None, "path": "a.tiff"}},
        {"prompt": "<image> Find x.", "figure": "a.png"},
        {"prompt": "Find x.", "image": "iVBORw0KGgoAAAANSUhEUg"},
        {"prompt": "Find x.", "image_url": "https://example.org/1"},
        {"prompt": "<video>Who?", "videos": ["a.mp4"]},
        {"prompt": "Find x.", "multi_modal_data": {"image": ["a.png"]}},
        {"prompt": [user("Find x.") | {"images": ["a.png"]}]},
        {"prompt": [user([{"type": "image"}, {"type": "text", "text": "Find x."}])]},
    ],
)
def test_a_row_that_needs_an_image_is_refused(tmp_path, row):
    with pytest.raises(InputError, match=r"a\.parquet:1.* text only"):
        read(save(tmp_path / "a.parquet", [row]))


def test_text_that_only_mentions_an_image_is_read(tmp_path):
    rows = [{"prompt": "What does SVG's <image> do?"}, {"prompt": "a", "images": []}, {"prompt": "b", "image": "py:3"}]
    assert read(save(tmp_path / "a.jsonl", rows)) == [(row["prompt"], None) for row in rows]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize("new_key", ["2000", "92000"])
def test_a_file_that_is_saved_during_a_run_gives_its_original_rows_or_stops(tmp_path, name, new_key):
    original = [{"prompt": f"q{number}", "answer": str(22000 + number)} for number in range(300)]
    edited = [{**row, "answer": new_key} if number == 200 else row for number, row in enumerate(original)]
    in_place, replaced = (save(tmp_path / f"{how}{name}", original) for how in ("in_place", "replaced"))
    stopped, kept = (read_rows(str(path), Data()) for path in (in_place, replaced))
    save(in_place, edited)
    os.utime(in_place, (1, 1))  # the clock may not have ticked since the first write
    save(tmp_path / name, edited).replace(replaced)
    assert [row.answer for row in kept] == [row["answer"] for row in original]
    with pytest.raises(InputError, match="was changed on disk"):
        stopped[200]
    for number, row in enumerate(original):
        try:
            assert stopped[number].answer == row["answer"]
        except InputError as error:
            assert "was changed on disk" in str(error)


@pytest.mark.parametrize(
    "last",
    [
        "Total,3",
        "Total score,3",
        "Column total,3",
        "TOTAL:,",
        'Grand total,"1,234"',
        "Total (2 rows),3",
        "Sum,=SUM(B2:B3)",
        "合计,3",
        "Totaal,3\n,",
    ],
)
def test_a_spreadsheets_total_is_refused(tmp_path, last):
    (path := tmp_path / "a.csv").write_text(f"prompt,answer\na,1\nb,2\n{last}\n")
    with pytest.raises(InputError, match=r"a\.csv:4 looks like a spreadsheet's"):
        read(path)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prompt,answer\nSubtotal,1\nb,2\n", [2]),
        ("prompt,answer\na,1\nTotal,3 apples\n", [3]),
        ("id,prompt,answer\n1,a,1\n2,Total,3\n", [3]),
        ("prompt,answer\na,1\nTotal of 2 and 3?,5\n", []),
        ("kind,prompt,answer\nsum,Add 1 and 1.,2\nsum,Add 2 and 3.,5\n", []),
    ],
)
def test_what_may_be_a_total_is_named(tmp_path, said, text, named):
    (path := tmp_path / "a.csv").write_text(text)
    assert len(read(path)) == 2
    assert [message.partition(" looks like")[0] for message in said] == [f"{path}:{line}" for line in named]


@pytest.mark.skipif(not (runs.SHARED / "cases").exists(), reason="needs the shared cases")
def test_the_shared_cases():
    found = [read(path) for pattern in ("0[89]-*", "1[01]-*") for path in sorted(runs.SHARED.glob(f"cases/{pattern}"))]
    assert [[key for _, key in rows] for rows in found] == [[["6"]], ["23"], ["23"], ["23"], ["23", "", "11"]]
    assert (found[1][0][0], found[2][0][0]) == ("Add up these numbers.\n14 and 9", [user("What is 14 + 9?")])


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"question": "Why?", "context": text} for text in [None] * 25 + ["Because."]], "'context'"),
        ([{"question": "Which?", "A": "1", "B": "2", "answer": "A"}], "'a' or 'b'"),
    ],
)
def test_a_late_or_lettered_part_of_the_question_is_named_too(tmp_path, said, rows, named):
    read(save(tmp_path / "a.jsonl", rows))
    assert f"sees only 'question', and not {named}" in said.pop()
