"""Recording a call by running it."""
