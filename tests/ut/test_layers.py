"""The imports keep to the layers of docs/architecture.md, which is read here."""

import ast
import re

import pytest

from tests.support import runs

PAGE = (runs.ROOT / "docs/architecture.md").read_text()
# By the path of a module or package, from the bottom.
LAYERS = {
    f"mindrl.{name.replace('/', '.')}": int(number)
    for number, names in re.findall(r"(?m)^\| (\d+) \| (.*?) \|", PAGE)
    for name in re.findall(r"`([\w/]+)`", names)
}


def imports(folder):
    """(importing module, imported name), those inside functions too."""
    for path in (runs.ROOT / folder).rglob("*.py"):
        module = ".".join(path.relative_to(runs.ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, start + alias.name) for alias in node.names)


def part_of(name):
    """What `mindrl` itself exports belongs to its `__init__`."""
    return max((part for part in LAYERS if f"{name}.".startswith(f"{part}.")), key=len, default="mindrl.__init__")


def test_a_part_imports_only_from_lower_layers():
    own = [(module, name) for module, name in imports("mindrl") if name.split(".")[0] == "mindrl"]
    upward = {
        (module, name)
        for module, name in own
        if part_of(module) != part_of(name) and LAYERS[part_of(name)] >= LAYERS[part_of(module)]
    }
    assert len(own) > 300 and not upward


def test_the_page_lists_every_part():
    parts = {f"mindrl.{path.stem}" for path in (runs.ROOT / "mindrl").glob("*.py")}
    parts |= {f"mindrl.{path.parent.name}" for path in (runs.ROOT / "mindrl").glob("*/__init__.py")}
    assert parts == {part for part in LAYERS if part.count(".") == 1}


@pytest.mark.parametrize(
    ("library", "users"),
    [
        ("mindrl", {"mindrl"}),
        ("patches", {"mindrl", "patches"}),
        ("checkpoint_convert", {"mindrl", "checkpoint_convert"}),
        ("ray", {"mindrl.cluster"}),
        ("vllm", {"mindrl.rollout.vllm"}),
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
