"""`python -m tritongrad`."""

from tritongrad.command import main

raise SystemExit(main())
