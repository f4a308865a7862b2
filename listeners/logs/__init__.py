"""Reading stored and growing logs: `formats` finds the format, and each format has a file."""
