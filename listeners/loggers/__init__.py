"""Hearing what is logged through other libraries. Each logger has a file; none of them imports its library."""
