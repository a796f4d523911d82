"""Hyperparameter sweeps. This layer knows optimizers only through the Optax protocol."""
