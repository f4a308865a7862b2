"""Reading stored and growing logs: `detect` finds the format, and each format has a file."""
