"""Run on every node: forms a Ray cluster, runs a mindrl command on the first node, and takes the cluster down."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mindrl.cluster.ray_runtime import attach_to_ray, import_ray, is_loopback, without_dashboard
from mindrl.errors import RunError

_RAY_START = "from mindrl.cluster.launch import ray_start; ray_start()"


def ray_start() -> None:
    """`ray start`, with no dashboard process. The first argument is the head's host."""
    import_ray(is_loopback(sys.argv[1]))
    from ray.scripts.scripts import start

    with without_dashboard():
        start.main(["--block", "--disable-usage-stats", *sys.argv[2:]])


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _wait(done: Callable[[], bool], seconds: float, what: str, node: subprocess.Popen | None = None) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if node and node.poll() is not None:
            raise RunError(f"Ray stopped with exit code {node.returncode} while waiting for {what}")
        if time.monotonic() > deadline:
            raise RunError(f"gave up after {seconds:g} s of waiting for {what}")
        time.sleep(0.5)


def _require_token() -> None:
    """Whoever reaches an open Ray cluster can run code on it."""
    given = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or (Path.home() / ".ray/auth_token").exists()
    if os.environ.setdefault("RAY_AUTH_MODE", "token") == "token" and not given:
        raise RunError("set RAY_AUTH_TOKEN to the same secret on every node, such as one from `openssl rand -hex 32`")


def _start_node(args: argparse.Namespace, *options: str) -> subprocess.Popen:
    cpus = [f"--num-cpus={args.cpus}"] if args.cpus else []
    # In a session of its own, so that Ctrl-C leaves Ray up while the run saves.
    command = [
        sys.executable,
        "-c",
        _RAY_START,
        args.host,
        "--min-worker-port=0",
        "--max-worker-port=0",
        *cpus,
        *options,
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)


def _lead(args: argparse.Namespace, node: subprocess.Popen) -> int:
    address = f"{args.host}:{args.port}"
    _wait(lambda: _answers(args.host, args.port), args.timeout, "the head node", node)
    with attach_to_ray(address):
        import ray

        joined = lambda: sum(entry["Alive"] for entry in ray.nodes()) >= args.nodes  # noqa: E731
        _wait(joined, args.timeout, f"all {args.nodes} nodes to join {address}", node)
    command = [sys.executable, "-m", "mindrl", *args.command, f"cluster.address={address}"]
    run = subprocess.Popen(command, start_new_session=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: run.send_signal(received))
    return run.wait()


def _follow(args: argparse.Namespace, node: subprocess.Popen) -> int:
    # A scheduler signals every node at once, and the run needs this one until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: signal.signal(received, signal.default_int_handler))
    while _answers(args.host, args.port):
        if node.poll() is not None:
            raise RunError(f"this node's Ray stopped with exit code {node.returncode}")
        time.sleep(1)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mindrl.cluster.launch", description=__doc__)
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--node-rank", type=int, required=True)
    parser.add_argument("--host", required=True, help="the address of node 0")
    parser.add_argument("--port", type=int, default=6379)
    parser.add_argument("--cpus", type=int, help="what this node offers (default: its cores)")
    parser.add_argument("--timeout", type=float, default=900, help="seconds to wait for the other nodes")
    parser.add_argument("command", nargs="+", help="such as: train RECIPE key=value")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    node = None
    try:
        _require_token()
        if args.node_rank == 0:
            own_address = f"--node-ip-address={socket.gethostbyname(args.host)}"
            node = _start_node(args, "--head", f"--port={args.port}", own_address, "--include-dashboard=false")
            return _lead(args, node)
        _wait(lambda: _answers(args.host, args.port), args.timeout, f"node 0 at {args.host}:{args.port}")
        node = _start_node(args, f"--address={args.host}:{args.port}")
        return _follow(args, node)
    except (RunError, OSError, KeyboardInterrupt) as error:
        print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
        return 1
    finally:
        if node:
            node.terminate()
            node.wait()


if __name__ == "__main__":
    raise SystemExit(main())
