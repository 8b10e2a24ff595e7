"""The imports keep to the layers of docs/architecture.md, which is read here."""

import ast
import functools
import re

import pytest

from mindrl.config.stages import STAGES
from tests.support import runs

PAGE = (runs.ROOT / "docs/architecture.md").read_text()
# By the name of a package or a top-level module of mindrl, from the bottom.
LAYERS = {
    f"mindrl.{name}": int(number)
    for number, names in re.findall(r"(?m)^\| (\d+) \| (.*?) \| (?:both|driver|ranks) \|", PAGE)
    for name in re.findall(r"`(.*?)`", names)
}


@functools.cache
def nodes(folder):
    """(path, node) for the modules, their imports and their comparisons."""
    return [
        (path.relative_to(runs.ROOT).as_posix(), node)
        for path in (runs.ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.Import | ast.ImportFrom | ast.Compare)
    ]


def imports(folder):
    """(importing module, imported name), those inside functions too."""
    for path, node in nodes(folder):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = path.removesuffix(".py").replace("/", ".")
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((module, start + alias.name) for alias in node.names)


def part_of(name):
    """What `mindrl` itself exports belongs to its `__init__`."""
    part = ".".join(name.split(".")[:2])
    return part if part in LAYERS else "mindrl.__init__"


def test_a_part_imports_only_from_lower_layers():
    own = [(module, name) for module, name in imports("mindrl") if name.split(".")[0] == "mindrl"]
    upward = {
        (module, name)
        for module, name in own
        if part_of(module) != part_of(name) and LAYERS[part_of(name)] >= LAYERS[part_of(module)]
    }
    assert len(own) > 300 and not upward


def test_the_page_lists_every_package_and_no_part_of_one():
    parts = {f"mindrl.{path.stem}" for path in (runs.ROOT / "mindrl").glob("*.py")}
    parts |= {f"mindrl.{path.parent.name}" for path in (runs.ROOT / "mindrl").glob("*/__init__.py")}
    assert parts == LAYERS.keys()


@pytest.mark.parametrize(
    ("library", "users"),
    [
        ("mindrl", {"mindrl"}),
        ("patches", {"mindrl", "patches"}),
        ("checkpoint_convert", {"mindrl", "checkpoint_convert"}),
        ("ray", {"mindrl.cluster"}),
        ("vllm", {"mindrl.sampling.vllm"}),
        (
            "megatron",
            {"patches", "mindrl.data.formats.indexed"}
            | {f"mindrl.{name}" for name in ("models", "training", "sampling", "cluster", "megatron_hook")},
        ),
    ],
)
def test_who_may_import_what(library, users):
    every = (pair for folder in ("mindrl", "patches", "checkpoint_convert") for pair in imports(folder))
    found = {module for module, name in every if name.split(".")[0] == library}
    assert found and not {module for module in found if not f"{module}.".startswith(tuple(f"{one}." for one in users))}


def texts_in(node):
    return {one.value for one in ast.walk(node) if isinstance(one, ast.Constant) and isinstance(one.value, str)}


@pytest.mark.parametrize("names", [{"cpu", "cuda", "npu", "xpu"}, set(STAGES)])
def test_nothing_compares_the_name_of_a_device_or_a_stage(names):
    """The dialects do, since they read other projects' recipes."""
    comparisons = [(path, node) for path, node in nodes("mindrl") if isinstance(node, ast.Compare)]
    found = [f"{path}:{node.lineno}" for path, node in comparisons if texts_in(node) & names]
    assert len(comparisons) > 500 and not [place for place in found if not place.startswith("mindrl/config/dialects/")]


def test_every_module_says_what_it_is_for():
    modules = [
        (path, node)
        for folder in ("mindrl", "patches", "checkpoint_convert")
        for path, node in nodes(folder)
        if isinstance(node, ast.Module)
    ]
    assert len(modules) > 200 and not [path for path, node in modules if not ast.get_docstring(node)]
