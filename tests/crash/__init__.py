"""Killing a real training process at seeded moments, resuming it, and comparing it with an unbroken run."""
