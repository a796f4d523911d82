"""Named optimizers, each a short chain of stages.

They take Optax's argument names and defaults, and give Optax's numbers, except where a docstring
says otherwise. Every numeric argument may be a number, a traced value or a schedule.
"""
