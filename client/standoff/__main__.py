from standoff.cli.main import main

raise SystemExit(main())
