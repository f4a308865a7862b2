"""Hearing what is logged through other libraries. No library is imported until its logger is attached."""
