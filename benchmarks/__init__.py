"""Speed and memory, each beside a peer. See docs/performance.md."""
