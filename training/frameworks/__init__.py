"""Callbacks through which a framework drives a run. Each file imports its framework, so it is imported when used."""
