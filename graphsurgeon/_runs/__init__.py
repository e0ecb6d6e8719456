"""Recording a call, and running it again with changes."""
