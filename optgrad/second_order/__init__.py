"""The exact Hessian, and what is built on it."""
