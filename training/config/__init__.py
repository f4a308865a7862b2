"""A run's config: its models, its layers, the user's own typed part, and its record in the run folder."""
