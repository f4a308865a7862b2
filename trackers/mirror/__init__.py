"""Keeping a copy of a run in an object store, from which a job on any machine can go on."""
