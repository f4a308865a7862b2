"""Choosing a stopping rule from finished runs. Only `tune` imports the modules here that import NumPy."""
