"""The `resultbus` command."""

from .app import main

__all__ = ["main"]
