"""`python -m graphsurgeon`."""

from graphsurgeon._show.command.cli import main

raise SystemExit(main())
