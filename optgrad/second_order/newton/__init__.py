"""Newton's method, and `minimize`."""
