"""A user's own `patches` and `checkpoint_convert`."""

import subprocess
import sys

import pytest

from mindrl.errors import InputError
from mindrl.user_code import find_function
from tests.support import runs
from tests.support.processes import Command


@pytest.fixture
def project(tmp_path):
    (tmp_path / "patches").mkdir()
    for name in ("patches/__init__.py", "checkpoint_convert.py"):
        (tmp_path / name).write_text("MINE = 1\n")
    return tmp_path.resolve()


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def test_a_command_works_beside_them_and_names_them(project):
    done = python(project, "-m", "mindrl", "--version")
    assert done.returncode == 0 and done.stdout.startswith("mindrl ")
    assert f"{project}/patches/__init__.py" in done.stderr and f"{project}/checkpoint_convert.py" in done.stderr


def test_a_script_that_has_imported_its_own_is_told_which(project):
    assert f"ImportError: {project}/patches/__init__.py" in python(project, "-c", "import patches, mindrl").stderr


@pytest.mark.parametrize(
    "line", ["import patches", "import os, patches as p", "from patches.a import b", "import helper"]
)
def test_a_reward_file_that_imports_its_own_is_refused(project, line):
    (project / "helper.py").write_text("import reward\nfrom patches import MINE\n")
    (project / "reward.py").write_text(f"def score(response):\n    {line}\n")
    with pytest.raises(InputError, match=f"rename {project}/patches/__init__.py"):
        find_function("reward.verifiers", f"{project}/reward.py:score", {})
    (project / "reward.py").write_text("from os import path as patches\ndef score(response):\n    return 1\n")
    assert find_function("reward.verifiers", f"{project}/reward.py:score", {}).function == "score"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[sys.executable, "-m", "mindrl"], [f"{sys.prefix}/bin/mindrl"]])
def test_training_on_ray_beside_them(project, tiny, launcher):
    (project / "reward.py").write_text("def score(response):\n    return len(response)\n")
    own = {"cluster.devices": 2, "reward.verifiers": ["reward.py:score"]}
    arguments = runs.as_arguments("run", runs.sampling_settings(tiny(), 1), own)
    with Command(*launcher, "train", *arguments, folder=project) as command:
        assert command.finish().count("patches/__init__.py") <= 1
    assert len(runs.metrics(project / "run")) == 1
