"""Run on every node: forms a Ray cluster, runs a mindrl command on the first node, and takes the cluster down."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mindrl.cluster.ray_runtime import attach_to_ray, count_nodes, ray_node
from mindrl.errors import RunError
from mindrl.host import SAME_SIGNAL_SECONDS


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _wait(done: Callable[[], bool], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise RunError(f"gave up after {seconds:g} s of waiting for {what}")
        time.sleep(0.5)


def _require_token() -> None:
    """Whoever reaches an open Ray cluster can run code on it."""
    in_environment = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    has_token = in_environment or (Path.home() / ".ray/auth_token").exists()
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if os.environ["RAY_AUTH_MODE"] == "token" and not has_token:
        raise RunError("set RAY_AUTH_TOKEN to the same secret on every node, such as one from `openssl rand -hex 32`")


def _lead(args: argparse.Namespace) -> int:
    """On node 0: start Ray's head, wait for the other nodes, and run the command. Returns its exit code."""
    address = f"{args.host}:{args.port}"
    with ray_node(args.host, args.port, is_head=True, cpus=args.cpus, is_alone=args.nodes == 1):
        with attach_to_ray(address):
            _wait(lambda: count_nodes() >= args.nodes, args.timeout, f"all {args.nodes} nodes to join {address}")
        command = [sys.executable, "-m", "mindrl", *args.command, f"cluster.address={address}"]
        # In a session of its own, so that it hears each signal once: from us.
        run = subprocess.Popen(command, start_new_session=True)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, frame: run.send_signal(received))
        code = run.wait()
        return code if code >= 0 else 128 - code  # as a shell reports a signal


def _outlive(host: str, port: int) -> None:
    """Return once the head has stopped answering."""
    misses = 0
    while misses < 3:
        misses = 0 if _answers(host, port) else misses + 1
        time.sleep(0.5)


def _exit_if_abandoned(host: str, port: int, joined: threading.Event) -> None:
    """Ray would retry for many minutes, deaf to signals, while the job holds its nodes."""
    _outlive(host, port)
    if not joined.is_set():
        print(f"error: node 0 at {host}:{port} stopped before this node had joined; see its output", file=sys.stderr)
        os._exit(1)


def _stay_after_one_signal() -> None:
    """A scheduler signals every node at once, and the run needs this one until it has saved. A later signal ends it."""
    first_times: dict[int, float] = {}

    def note(number: int, frame: object) -> None:
        if time.monotonic() - first_times.setdefault(number, time.monotonic()) > SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, note)


def _follow(args: argparse.Namespace) -> int:
    """On the other nodes: join the Ray cluster, and stay until its head has gone."""
    _wait(lambda: _answers(args.host, args.port), args.timeout, f"node 0 at {args.host}:{args.port}")
    joined = threading.Event()
    threading.Thread(target=_exit_if_abandoned, args=(args.host, args.port, joined), daemon=True).start()
    with ray_node(args.host, args.port, is_head=False, cpus=args.cpus):
        joined.set()
        _stay_after_one_signal()
        _outlive(args.host, args.port)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run this node's part of the launch, and return its exit code."""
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
    try:
        _require_token()
        return _follow(args) if args.node_rank else _lead(args)
    except (RunError, OSError, KeyboardInterrupt) as error:
        print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    raise SystemExit(main())
