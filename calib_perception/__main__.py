"""`python -m calib_perception`."""

from calib_perception.cli.main import main

raise SystemExit(main())
