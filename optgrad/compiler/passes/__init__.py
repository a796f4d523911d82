"""The rewrites that `rewriter.py` lists. Each changes only the rounding of a result."""
