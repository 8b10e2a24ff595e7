"""TCP stores, and the process groups for weight sync, whose members belong to different torch.distributed worlds."""

import socket
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def listening_store(host: str) -> tuple[dist.Store, int]:
    """Start a TCP store on a free port of `host`, and return it with that port.

    It is handed a bound socket, since torch would otherwise listen on every interface.
    """
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()), port


def side_group(
    name: str, store: dist.Store, rank: int, size: int, backend: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Join a process group outside this process's world, as `rank` of `size`. Its members rendezvous in `store`.

    torch has no public way to make one. SGLang makes its side in just this way, so the keys in the store match.
    """
    prefixed = dist.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(size, rank, [], dist.Backend(backend), prefixed, name, timeout=timeout)  # type: ignore[arg-type]
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def leave_side_group(group: dist.ProcessGroup) -> None:
    """Free this process's end of a side group. Unlike `destroy_process_group`, it waits for no other member."""
    c10d._abort_process_group(group)
