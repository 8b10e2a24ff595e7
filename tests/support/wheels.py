"""Wheels that tests read and never install."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "mindrl-tests"


def wheel_path(name, version):
    pattern = f"{name.replace('-', '_')}-{version}-*.whl"
    if not list(_CACHE.glob(pattern)):
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 34)]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", f"--dest={_CACHE}", *platforms]
        if subprocess.run([*command, "--python-version=3.11", f"{name}=={version}"], capture_output=True).returncode:
            pytest.skip(f"{name} {version} could not be downloaded")
    return next(_CACHE.glob(pattern))
