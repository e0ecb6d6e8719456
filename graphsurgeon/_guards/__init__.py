"""Guards on Python state: what a recorded call could read, and whether that is still as it was."""
