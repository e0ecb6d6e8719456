"""The `graphsurgeon` command and its demo."""
