"""What ranks do with checkpoint files: which they open, and writes that are held up or fail."""

import errno
import os
import time
from pathlib import Path

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoint_convert import conversion
from checkpoint_convert.formats import run_files
from tests.support.forked_cluster import ForkedCluster

_USUAL_FLUSH = run_files.flush_to_disk


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "c10d" not in func.namespace, f"a save calls {func}"
        return func(*args, **(kwargs or {}))


def _watch(worker, folder, full_disk):
    def noting(what, function):
        def noted(path, *arguments, **options):
            with open(folder / f"{what}_{dist.get_rank()}", "a") as log:
                print(path, file=log)
            return function(path, *arguments, **options)

        return noted

    def call(role, method, *arguments, usual=worker.call):
        if method != "save":
            return usual(role, method, *arguments)
        with _NoCollectives():
            return usual(role, method, *arguments)

    def flush(path, recursive):
        if full_disk and full_disk in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        _USUAL_FLUSH(path, recursive)

    run_files.read_safetensors = noting("opened", run_files.read_safetensors)
    run_files.flush_to_disk = flush
    conversion.write_safetensors = noting("exported", conversion.write_safetensors)
    worker.call = call


def watch_ranks(monkeypatch, folder, full_disk=None):
    """Forked ranks list in `folder` what they open and export, and fail at a collective in a save.

    The disk is full for a file whose path has `full_disk` in it.
    """

    def start(cluster, pools):
        groups = _USUAL_START(cluster, pools)
        for group in cluster.groups:
            group.run(_watch, folder, full_disk)
        return groups

    folder.mkdir()
    monkeypatch.setattr(ForkedCluster, "start", start)


_USUAL_START = ForkedCluster.start


def listed(folder, what, rank):
    log = folder / f"{what}_{rank}"
    return [Path(line) for line in log.read_text().splitlines()] if log.exists() else []


def _flush_when_let(path, recursive):
    hold = Path(os.environ["MINDRL_TEST_HOLDS"], f"hold_{dist.get_rank()}")
    while path.suffix == run_files.UNFINISHED_SUFFIX and hold.exists():
        time.sleep(0.02)
    _USUAL_FLUSH(path, recursive)


def loss_on_a_slow_disk(tokens, config):
    """A policy loss. From its first call on, a rank's writes stall while `$MINDRL_TEST_HOLDS/hold_RANK` exists."""
    run_files.flush_to_disk = _flush_when_let
    return -tokens.advantages * tokens.log_ratio.exp()
