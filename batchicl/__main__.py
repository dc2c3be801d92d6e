from batchicl.app.cli.main import main

raise SystemExit(main())
