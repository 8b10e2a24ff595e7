"""Users' files as they are saved: the same rows as from a clean file, or a message that names the cause."""

import csv
import gzip
import io
import json
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl import InputError
from mindrl.config.schema import Data
from mindrl.data.formats import jsonl
from mindrl.data.rows import read_rows
from tests.support import runs

WESTERN = [("Café für zwei, s'il vous plaît?", "007"), ('Say "ação"\non two lines; twice', "2.5"), ("Plain", "18")]
CHINESE = [("小明有3个苹果, 还剩几个?", "007"), ("設x為2\n求x", "2.5"), ("Plain", "18")]


def read(names, **settings):
    names = list(map(str, names)) if isinstance(names, list) else str(names)
    return [(row.prompt, row.answer) for row in read_rows(names, Data(**settings))]


def as_csv(pairs, header=("prompt", "answer"), **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **options}).writerows([header, *pairs])
    return text.getvalue()


def as_dicts(pairs, header=("prompt", "answer")):
    return [dict(zip(header, pair, strict=True)) for pair in pairs]


def as_lines(pairs, **options):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in as_dicts(pairs, **options))


FORMS = {
    "a.jsonl": as_lines,
    "blank.jsonl": lambda pairs: "\n" + as_lines(pairs).replace("}\n", "}\n \n"),
    "case.jsonl": lambda pairs: as_lines(pairs, header=("Question", "ANSWER ")),
    "lines.json": as_lines,
    "array.json": lambda pairs: json.dumps(as_dicts(pairs), ensure_ascii=False),
    "pretty.json": lambda pairs: json.dumps(as_dicts(pairs), ensure_ascii=False, indent=2),
    "pretty.jsonl": lambda pairs: "\n".join(json.dumps(row, ensure_ascii=False, indent=1) for row in as_dicts(pairs)),
    "a.csv": as_csv,
    "a.tsv": lambda pairs: as_csv(pairs, delimiter="\t"),
    "semicolon.csv": lambda pairs: "sep=;\n" + as_csv(pairs, delimiter=";", quoting=csv.QUOTE_ALL),
    "title.csv": lambda pairs: (
        "Question,\n,\nMade on Monday, by hand\n" + as_csv(pairs, (" Question", "Answer")) + ",\n"
    ),
    "indexed.txt": lambda pairs: as_csv(
        [(n, *pair, "") for n, pair in enumerate(pairs)], ("", "problem", "answer", "")
    ),
    "joined.csv": lambda pairs: as_csv(pairs[:1]) + as_csv(pairs[1:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_encoding(tmp_path, monkeypatch, name):
    warnings, path = [], tmp_path / name
    monkeypatch.setattr(logging.getLogger("mindrl"), "handle", lambda record: warnings.append(record.getMessage()))
    for pairs, legacy in ((WESTERN, "cp1252"), (CHINESE, "gb18030")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", legacy):
            for ending in ("\n", "\r\n", "\r"):
                warnings.clear()
                path.write_bytes(FORMS[name](pairs).replace("\n", ending).encode(encoding))
                assert read(path) == pairs, (encoding, ending)
                expected = f"{path} is not UTF-8, and is read as {legacy}; if that is wrong, set data.encoding"
                assert warnings == [expected] * (encoding == legacy)


def test_an_encoding_is_told_from_one_that_also_fits_or_can_be_stated(tmp_path):
    path = tmp_path / "data.csv"
    for text, encoding, stated in (("cafés", "cp1252", None), ("中文", "gbk", None), ("Привет", "cp1251", "cp1251")):
        path.write_bytes(as_csv([(text, "1")]).encode(encoding))
        assert read(path, encoding=stated) == [(text, "1")]


texts = st.text(st.sampled_from('ab ,;"\n\t[]{}\\é中'), min_size=1, max_size=12).map(lambda text: f"x{text}y")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=9), st.sampled_from(list(FORMS)))
def test_any_text_comes_back(tmp_path_factory, pairs, name):
    (path := tmp_path_factory.mktemp("any") / name).write_text(FORMS[name](pairs))
    assert read(path) == pairs


def test_an_array_is_read_in_pieces(tmp_path):
    pairs = [(f"{number} " + 'a"é' * 999, str(number)) for number in range(700)]
    (path := tmp_path / "data.json").write_text(json.dumps(as_dicts(pairs), indent=1))
    assert path.stat().st_size > 4 * jsonl.MIB and read(path) == pairs
    assert read_rows(str(path), Data())[699].origin == f"{path}:{2 + 4 * 699}"


def test_numbers_become_the_text_of_the_clean_file(tmp_path):
    path = runs.write_jsonl(
        tmp_path / "a.jsonl", as_dicts(("q", n) for n in (18, 18.0, 100.0, 2.5, 1e-7, [1, 2], "007"))
    )
    assert [answer for _, answer in read(path)] == ["18", "18", "100", "2.5", "0.0000001", ["1", "2"], "007"]


def test_parquet_in_verls_layout_and_a_chat_in_a_cell(tmp_path):
    chats = [[{"role": "user", "content": "a"}], [{"role": "system", "content": "b", "name": "n"}] * 2] * 3
    rows = [
        {"data_source": "gsm8k", "prompt": chat, "reward_model": {"ground_truth": "007"}, "extra_info": {"index": n}}
        for n, chat in enumerate(chats)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet", row_group_size=4)
    assert read(tmp_path / "train.parquet") == [(chat, "007") for chat in chats]
    assert read_rows(str(tmp_path / "train.parquet"), Data())[5].fields["extra_info"] == {"index": 5}
    (tmp_path / "chat.csv").write_text(as_csv([(json.dumps(chats[0]), 1), (repr(chats[1]), 2)]))
    assert read(tmp_path / "chat.csv") == [(chats[0], "1"), (chats[1], "2")]


def test_a_tsv_without_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"Hi" she said, 5" tall\t1\n')
    assert read(tmp_path / "a.tsv") == [('"Hi" she said, 5" tall', "1")]


def test_globs_folders_and_lists(tmp_path):
    (folder := tmp_path / "sets").mkdir()
    for pair, name in zip(WESTERN, ("part-2.csv", "part-10.jsonl", "z[1].json"), strict=True):
        (folder / name).write_text(FORMS["a.csv" if "csv" in name else "a.jsonl"]([pair]))
    assert read(folder) == read(f"{tmp_path}/**/*.*") == read([f"{folder}/part-*", folder / "z[1].json"]) == WESTERN
    with pytest.raises(InputError, match="no file matches"):
        read(f"{folder}/*.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\na,1\n", r"no column named prompt or .* \['text', 'label'\]"),
        ("a.csv", b"prompt,answer\na,1\nb, c,2\n", "a.csv:3 has 3 values, and the header 2"),
        ("a.csv", b'prompt,answer\n"a\nb",1\n"c,2\nd,3\n', "a.csv:4 has a stray quote"),
        ("a.csv", b"prompt,answer,Answer\na,1,2\n", "two columns named answer"),
        ("a.csv", b"prompt,answer\n,1\n", "a.csv:2 has no value for 'prompt'"),
        ("a.jsonl", b'{"Prompt": "a", "PROMPT": "b"}', "could be either"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("a.jsonl", '{"prompt": "中文中文中文"}\n'.encode() + b'{"prompt": "\xff"}', "a.jsonl:2 is not UTF-8"),
        ("a.jsonl", b'{"prompt": "\x81 \x8d"}', "a.jsonl:1 is not UTF-8 text; .* set data.encoding"),
        ("a.json", b'[{"prompt": "a"}\n{"prompt": "b"}]', "a.json:2 is not valid JSON"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": "b', "a.json:2 is not valid JSON"),
        ("a.json", b'["a"]', "a.json:1 holds a JSON str"),
        ("a.json", b"[]", "is empty"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "unpack it"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


UNDER_A_CAP = """
import resource, sys, pathlib, psutil, pyarrow.parquet
from mindrl import InputError
from mindrl.config.loading import load_recipe
from mindrl.config.schema import Data
from mindrl.data.rows import read_rows
from mindrl.reporting.baselines import Baseline

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 200 * 2**20, -1))
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.*")):
    try:
        if path.suffix == ".yaml":
            load_recipe(path, {})
        Baseline(path, None) if "baseline" in path.name else list(read_rows(str(path), Data()))
    except InputError as error:
        print(path.name, error)
"""


@pytest.mark.slow
def test_what_is_beyond_a_limit_is_refused_under_a_memory_cap(tmp_path):
    for name, start in (("row.jsonl", '{"prompt": "'), ("row.json", '[{"prompt": "'), ("row.csv", 'prompt\n"')):
        with open(tmp_path / name, "w") as file:
            file.writelines([start, *["a" * 2**20 + "\n" * (name == "row.csv")] * 250])
    pq.write_table(pa.table({"prompt": ["a" * 250 * 2**20]}), tmp_path / "row.parquet", compression="zstd")
    for levels in (65, 10**6):
        row = '{"prompt": "a", "more": ' + "[" * levels + "]" * levels + "}"
        for name, text in (("rows.jsonl", row), ("rows.json", f"[{row}]"), ("baseline.json", row)):
            (tmp_path / f"deep{levels}{name}").write_text(text)
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
    (tmp_path / "group").mkdir()
    for name, text in {
        "aliases.yaml": bomb,
        "group/aliases.yaml": bomb,
        "composed.yaml": "defaults: [{group: aliases}]",
        "deep.yaml": "a: " + "[" * 10**5,
        "deepened.yaml": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)),
        "large.yaml": "# more\n" * 2**18,
        "ring.yaml": "a: &a [*a]",
    }.items():
        (tmp_path / name).write_text(text)
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, tmp_path], capture_output=True, text=True, timeout=120)
    found = dict(line.split(" ", 1) for line in result.stdout.splitlines())
    assert len(found) == 16, result.stderr
    reasons = {
        "row": "16 MiB",
        "deep": "levels",
        "alia": "20000 values",
        "comp": "20000",
        "lar": "1 MiB",
        "ring": "own",
    }
    for name, message in found.items():
        assert next(reason for start, reason in reasons.items() if name.startswith(start)) in message
    for path in tmp_path.glob("row.*"):
        path.unlink()


CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: other
  data_files: other/*.csv
---
"""
HUB = {
    "team/carded": {
        "README.md": CARD,
        "main/train-0.jsonl": as_lines(WESTERN[:1]),
        "main/train-1.jsonl": as_lines(WESTERN[1:2]),
        "main/test-0.jsonl": as_lines(WESTERN[2:]),
        "other/all.csv": as_csv(WESTERN[:1]),
    },
    "team/bare": {
        "data/train.csv": as_csv(WESTERN[:1]),
        "constraints.csv": "no",
        "validation.csv": as_csv(WESTERN[2:]),
    },
}
ASKING_THE_HUB = """
import json, sys
from mindrl.config.schema import Data
from mindrl.data.rows import read_rows

for name in sys.argv[1:]:
    try:
        print(json.dumps([row.answer for row in read_rows(name.rstrip("?"), Data(), not name.endswith("?"))]))
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")
        files, name = HUB.get("/".join(parts[2:4])), "/".join(parts[6:])
        if files is None or parts[1] != "datasets":
            return self.send_error(404)
        if "tree" in parts:
            text = json.dumps(
                [{"type": "file", "path": path, "size": len(files[path].encode()), "oid": "0"} for path in files]
            )
        elif "resolve" in parts:
            text = files[name]
        else:
            listed = [{"rfilename": path} for path in files]
            text = json.dumps({"id": "/".join(parts[2:4]), "sha": "a" * 40, "siblings": listed})
        self.send_response(200)
        for key, value in {
            "Content-Length": len(text.encode()),
            "ETag": abs(hash(text)),
            "X-Repo-Commit": "a" * 40,
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(text.encode() * (self.command == "GET"))

    do_HEAD = do_GET


def test_a_data_set_of_the_hub_by_name(tmp_path):
    expected = {
        "team/carded:main": ["007", "2.5"],
        "team/carded:main?": ["18"],
        "team/carded:main:test": ["18"],
        "team/carded:other": ["007"],
        "team/bare": ["007"],
        "team/bare?": ["18"],
        "team/bare:validation": ["18"],
    }
    wrong = {"team/carded": "choose from main, other", "team/carded:main:tset": "did you mean test?", "team/no": "Hub"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", ASKING_THE_HUB, *expected, *wrong]
        result = subprocess.run(
            command, env={**variables, "HF_HUB_DISABLE_TELEMETRY": "1"}, cwd=runs.ROOT, capture_output=True
        )
        server.shutdown()
    found = list(map(json.loads, result.stdout.splitlines()))
    assert found[: len(expected)] == list(expected.values())
    assert all(part in message for part, message in zip(wrong.values(), found[len(expected) :], strict=True))
