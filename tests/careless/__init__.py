"""Generated training scripts, many of them careless, and what must be true after each."""
