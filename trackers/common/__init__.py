"""Plumbing that every folder shares: errors, messages, settings and files. Nothing here knows about events."""
