from groot_thor_ros.cli.main import main

raise SystemExit(main())
