"""Evaluate a function of many examples a block at a time, with the same result."""
