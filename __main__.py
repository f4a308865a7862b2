"""``python -m resultbus``, for where scripts are not on the PATH."""

from .cli import main

main()
