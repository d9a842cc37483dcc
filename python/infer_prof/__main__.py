"""`python -m infer_prof`."""

from infer_prof.cli import main

raise SystemExit(main())
