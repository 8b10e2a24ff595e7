from mindrl.cli import main

raise SystemExit(main())
