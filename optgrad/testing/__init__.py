"""Checks for anyone's gradient transformation, built on chex."""

from optgrad.testing.check import PropertyError, check_transform
from optgrad.testing.matching import assert_matches

__all__ = ["PropertyError", "assert_matches", "check_transform"]
