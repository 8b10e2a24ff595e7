"""`python -m mindrl`, which is the same as the `mindrl` command."""

from mindrl.cli import main

raise SystemExit(main())
