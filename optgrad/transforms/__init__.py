"""Stages and the combinators that join them."""
