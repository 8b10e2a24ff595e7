"""The entry point of `python -m checkpoint_convert`."""

from checkpoint_convert.cli import main

raise SystemExit(main())
