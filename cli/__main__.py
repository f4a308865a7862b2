"""``python -m resultbus.cli``, for where scripts are not on the PATH."""

from .app import main

main()
