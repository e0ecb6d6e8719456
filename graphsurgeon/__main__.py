"""`python -m graphsurgeon`."""

from graphsurgeon._cli import main

raise SystemExit(main())
