"""Rewrites that make a traced run faster on a CPU. Only the order of its sums changes."""
