"""The journal, which is a run's own record: writing it, reading it, and what it means."""
