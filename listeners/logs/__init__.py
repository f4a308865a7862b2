"""Reading stored and growing logs: `opening` finds the format, and each format has a file."""
