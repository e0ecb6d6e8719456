"""What every rewritten module shares: dry runs, guards and variants."""
