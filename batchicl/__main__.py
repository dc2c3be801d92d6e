from batchicl.cli import main

raise SystemExit(main())
