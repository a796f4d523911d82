"""The `optgrad` command: a thin shell over the public API."""

from optgrad.cli.commands import main

__all__ = ["main"]
