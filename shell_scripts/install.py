"""Builds the environment that environment.sh asks for. It runs before anything is installed."""

import argparse
import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
TORCH, ASCEND_TORCH, MEGATRON, SGLANG, VLLM_ASCEND = "2.13.0", "2.10.0", "0.16.1", "0.5.23", "v0.23.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
ASCEND_INDEX = "https://mirrors.huaweicloud.com/ascend/repos/pypi"
# An extra is left out when its package is there already, perhaps built for this machine.
PACKAGE_OF_EXTRA = {"cuda": "torch", "ascend": "torch_npu", "vllm": "vllm", "sglang": "sglang"}

# A bare path would leave the folder's own .pth files unread, and with them every editable install.
_BORROWING_LINES = """
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(f"import site; site.addsitedir({folder!a})")
"""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Python:
    def __init__(self, path: str | Path) -> None:
        self.path = str(path)

    def output(self, code: str) -> str:
        # Without the working directory, where a folder named `vllm` would pass for the package.
        code = f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"
        return subprocess.run([self.path, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def has(self, package: str) -> bool:
        return self.output(f"import importlib.util as u; print(bool(u.find_spec({package!r})))") == "True"

    def torch_version(self) -> str | None:
        return self.output("import importlib.metadata as m; print(m.version('torch'))") if self.has("torch") else None

    def create(self, venv: Path) -> None:
        say(f"Creating {venv}")
        subprocess.run([self.path, "-m", "venv", str(venv)], check=True)

    def pip_install(self, requirements: list[str], log: Path, advice: str = "") -> None:
        with open(log, "w") as file:
            result = subprocess.run([self.path, "-m", "pip", "install", *requirements], stdout=file, stderr=file)
        if result.returncode:
            say("\n".join(log.read_text(errors="replace").splitlines()[-20:]))
            sys.exit(f"The install failed; all of it is in {log}{advice}")

    @property
    def pip(self) -> str:
        """For a command that the user pastes."""
        return f"{shlex.quote(self.path)} -m pip"


def create_environment(base: Python, venv: Path) -> None:
    """Where the base has torch, as in a vendor's image, its packages are used in place."""
    base.create(venv)
    if base.has("torch"):
        packages = Python(venv / "bin/python").output("import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(packages, "own_torch.pth").write_text(base.output(_BORROWING_LINES) + "\n")


def stop(reason: str, commands: list[str]) -> None:
    sys.exit("\n  ".join([reason, *commands]) + "\nThen run this again.")


def require_vllm_ascend(python: Python) -> None:
    """PyPI's wheel of it is for the A2 alone, and vLLM's wheel is for another torch."""
    if python.has("vllm") and python.has("vllm_ascend"):
        return
    pip, cpu_index = python.pip, f"--extra-index-url {TORCH_CPU_INDEX}"
    stop(
        "vLLM on Ascend needs vllm-ascend, which is built for your chip, with packages from Huawei's index.\n"
        f"Use the image quay.io/ascend/vllm-ascend:{VLLM_ASCEND}-a3 (for an A2, without -a3) and a new MINDRL_VENV.\n"
        "Or build it on a node with an NPU, in a folder outside this checkout that every node can read:",
        [
            "source /usr/local/Ascend/ascend-toolkit/set_env.sh && source /usr/local/Ascend/nnal/atb/set_env.sh",
            f"git clone --depth 1 --branch {VLLM_ASCEND} https://github.com/vllm-project/vllm",
            f"git clone --depth 1 --branch {VLLM_ASCEND} --recursive https://github.com/vllm-project/vllm-ascend",
            f"VLLM_TARGET_DEVICE=empty {pip} install -e ./vllm {cpu_index}",
            f"{pip} install -e ./vllm-ascend {cpu_index} --extra-index-url {ASCEND_INDEX}",
            f"{pip} uninstall -y triton triton-ascend",
            f"{pip} install triton-ascend==3.2.2 --extra-index-url {ASCEND_INDEX}",
        ],
    )


def require_torch_for_ascend(python: Python) -> None:
    """On x86-64, PyPI's torch is built for CUDA, and torch-npu does not load beside it."""
    found, is_x86 = python.torch_version(), platform.machine() == "x86_64"
    if found not in ([f"{ASCEND_TORCH}+cpu"] if is_x86 else [f"{ASCEND_TORCH}+cpu", ASCEND_TORCH, None]):
        command = f"{python.pip} install torch=={ASCEND_TORCH}" + f"+cpu --index-url {TORCH_CPU_INDEX}" * is_x86
        stop(f"torch-npu needs the CPU build of torch {ASCEND_TORCH}:", [command])


def require_sglang_tools(python: Python) -> None:
    if python.output("print(sys.version_info >= (3, 11))") != "True":
        sys.exit(f"SGLang {SGLANG} needs Python 3.11 or newer: set PYTHON, and MINDRL_VENV to a new folder")
    # Where SGLang looks.
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    if not any(map(shutil.which, places)):
        stop(
            "SGLang compiles its kernels at run time, and there is no nvcc. Install the CUDA 13 toolkit, and name it:",
            ["export CUDA_HOME=/usr/local/cuda-13.0", "export LD_LIBRARY_PATH=$CUDA_HOME/lib64:$LD_LIBRARY_PATH"],
        )


def install_sglang(python: Python, venv: Path) -> None:
    """It pins another torch than mindrl's, so its environment shares nothing."""
    if not (venv / "bin/pip").exists():
        python.create(venv)
    say(f"Installing SGLang into {venv} (a few minutes, once)")
    Python(venv / "bin/python").pip_install([f"sglang=={SGLANG}"], venv / "install.log")


def install(venv: Path, extras: list[str]) -> None:
    python, on_ascend = Python(venv / "bin/python"), "ascend" in extras
    if on_ascend and "vllm" in extras:
        require_vllm_ascend(python)
    if "cuda" in extras and (python.torch_version() or "").endswith("+cpu"):
        sys.exit(
            f"This recipe is for CUDA, and torch {python.torch_version()} is built for CPU. Set MINDRL_VENV to a new "
            "folder, and PYTHON to an interpreter without torch. On a machine with no GPU, pass --rehearse."
        )
    missing = [one for one in extras if one not in PACKAGE_OF_EXTRA or not python.has(PACKAGE_OF_EXTRA[one])]
    if "sglang" in missing and on_ascend:
        sys.exit("PyPI's SGLang is for CUDA. Install it for Ascend yourself, and name its Python in rollout.python")
    if "sglang" in missing:
        require_sglang_tools(python)
    if "ascend" in missing:
        require_torch_for_ascend(python)

    say(f"Installing mindrl into {venv} (a few minutes, once)")
    own_torch = python.torch_version()
    torch = own_torch or (ASCEND_TORCH if on_ascend else TORCH)
    megatron = os.environ.get("MINDRL_MEGATRON") or MEGATRON
    named = ",".join(one for one in missing if one != "sglang")
    project = f"{ROOT}[{named}]" if named else str(ROOT)
    advice = (
        f"\ntorch {own_torch} was there already, and is never replaced. If it is in the way, "
        "set MINDRL_VENV to a new folder, and PYTHON to an interpreter without torch."
    )
    requirements = [f"torch=={torch}", f"megatron-core=={megatron}", "--editable", project]
    python.pip_install(requirements, venv / "install.log", advice if own_torch else "")
    if "sglang" in missing:
        install_sglang(python, venv / "sglang")


def wait_for_lock(descriptor: int, venv: Path) -> None:
    """A POSIX lock, since some cluster file systems keep `flock` to one node."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        say(f"Waiting for another install into {venv}")
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError:
        say(f"{venv} cannot be locked, so let one node finish this install before the others start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("extras", help="separated by commas")
    parser.add_argument("stamp", help="what to record once the install is complete")
    args = parser.parse_args()
    venv, extras = args.venv, [one for one in args.extras.split(",") if one]
    venv.mkdir(parents=True, exist_ok=True)
    with open(venv / ".install-lock", "a") as lock:
        wait_for_lock(lock.fileno(), venv)
        if not (venv / "bin/pip").exists():
            create_environment(Python(sys.executable), venv)
        # Listing the folder, unlike opening one name, makes NFS forget that a file was absent.
        stamps = [path for path in venv.glob(".mindrl-*") if not extras or path.name == f".mindrl-{args.extras}"]
        stamp = os.fsencode(f"{args.stamp}\n")
        if not any(path.read_bytes() == stamp for path in stamps):
            # This install undoes any for another checkout or release of Megatron, whatever extras that had.
            for path in list(venv.glob(".mindrl-*")):
                if path.read_bytes() != stamp:
                    path.unlink()
            install(venv, extras)
            (venv / f".mindrl-{args.extras or 'base'}").write_bytes(stamp)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The install failed: {error}")
