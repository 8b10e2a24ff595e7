from checkpoint_convert.cli import main

raise SystemExit(main())
