"""Judge whether a point is a minimum. `optimality.py` has the whole test."""
