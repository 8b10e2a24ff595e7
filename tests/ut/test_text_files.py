"""Bytes to text: the right text, or a refusal that names the remedy."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl import InputError
from mindrl.config.schema import Data
from mindrl.data.rows import read_rows
from mindrl.text_files import MIB, open_as_utf8, read_text

PLAIN = '{"prompt": "What is 14 + 9?", "answer": "23"}\n'
CHINESE = "小明有三个苹果, 吃了一个, 还剩几个?"
POLISH = "Paweł miał pięć jabłek i zjadł dwa. Ile jabłek mu zostało?"


def line(prompt):
    return json.dumps({"prompt": prompt, "answer": "3"}, ensure_ascii=False) + "\n"


def decoded(path, content):
    path.write_bytes(content)
    warnings = []
    return read_text(path, 16, warnings.append), warnings


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("A pen costs £3. How much are two?", "cp1252"),
        ("Janet\u2019s ducks lay 16 eggs, at €2 each.", "cp1252"),
        ("Wie groß ist die Fläche für fünf Äpfel?", "cp1252"),
        ("Café, with charset=gb18030 in its text", "cp1252"),
        (CHINESE, "gb18030"),
        ("What is 2 + 2?", "utf-16-le"),
        ("What is 2 + 2?", "utf-16-be"),
        (CHINESE, "utf-16-le"),
    ],
)
def test_a_file_with_no_mark_wherever_its_telling_rows_are(tmp_path, prompt, encoding):
    row = line(prompt)
    for text in (row, PLAIN * 2000 + row, row * 2000, (row * 2000).replace("\n", " ")):
        found, warnings = decoded(tmp_path / "a.jsonl", text.encode(encoding))
        assert found == text
        assert [f"read as {encoding};" in one for one in warnings] == [True] * (not encoding.startswith("utf"))


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("太郎はりんごを五つ持っています。二つ食べると、残りはいくつですか。", "shift_jis"),
        ("小明有五個蘋果, 吃了兩個, 還剩下幾個?", "big5"),
        ("철수는 사과를 다섯 개 가지고 있습니다. 두 개를 먹으면 몇 개가 남습니까?", "euc_kr"),
        ("Маша купила пять яблок и съела два. Сколько яблок осталось?", "cp1251"),
        pytest.param(POLISH, "cp1250", marks=pytest.mark.xfail(strict=True, reason="the library takes it for cp1252")),
    ],
)
def test_one_row_in_another_encoding_is_refused_until_it_is_stated(tmp_path, prompt, encoding):
    for name, text in (("a.jsonl", line(prompt)), ("a.csv", f'prompt,answer\n"{prompt}",3\n')):
        (path := tmp_path / name).write_bytes(text.encode(encoding))
        with pytest.raises(InputError, match=r"is not UTF-8 text; .* set data\.encoding"):
            read_rows(str(path), Data())
        assert read_rows(str(path), Data(encoding=encoding))[0].prompt == prompt


def test_cp1250_is_never_read_without_a_word(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(line(POLISH).encode("cp1250"))
    warnings = []
    open_as_utf8(path, None, "set data.encoding", warnings.append).close()
    assert warnings == [f"{path} is not UTF-8, and is read as cp1252; if that is wrong, set data.encoding"]
    assert read_rows(str(path), Data(encoding="cp1250"))[0].prompt == POLISH


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_utf8_is_read_as_utf8_however_garbled_it_looks(tmp_path_factory, text):
    text = f"text{text}Ã©\0\x1b±§"
    assert decoded(tmp_path_factory.mktemp("utf8") / "a", text.encode()) == (text, [])


@pytest.mark.parametrize("rows", [3, 2000])
@pytest.mark.parametrize("prompt", [CHINESE, "Wie groß ist die Fläche für fünf Äpfel?"])
def test_a_stray_byte_does_not_turn_utf8_into_another_encoding(tmp_path, prompt, rows):
    with pytest.raises(InputError, match=f"a.jsonl:{rows + 1} is not UTF-8"):
        decoded(tmp_path / "a.jsonl", line(prompt).encode() * rows + line("café au lait").encode("cp1252"))


def test_a_large_file_is_not_held_whole(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(row := line(CHINESE).encode("gb18030"))
    open_as_utf8(path, warn=str).close()  # the library's tables are loaded
    path.write_bytes(row * (count := 32 * MIB // len(row)))
    tracemalloc.start()
    with open_as_utf8(path, warn=str) as file:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert file.seek(0, 2) == count * len(line(CHINESE).encode()) and peak < 16 * MIB
