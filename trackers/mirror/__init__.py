"""Keeping a copy of a run in an object store, from which a job on any machine can go on.

The rest of resultbus reads only local folders, through the names here. :func:`local_folder` turns a path or a URL into
one, and :func:`fetch_items` downloads what a checkpoint lacks. Whoever writes imports `job` or `writer`.
"""

from .client import MirrorError, PathOrUrl, checked_url, is_bucket_url, require_client, run_and_checkpoint
from .layout import LostObjectError
from .local import LocalFolder, current_folder, fetch_items, local_checkpoint, local_folder, naming_urls, with_urls
from .stubs import is_stub, items_here, url_of

__all__ = [
    "LocalFolder",
    "LostObjectError",
    "MirrorError",
    "PathOrUrl",
    "checked_url",
    "current_folder",
    "fetch_items",
    "is_bucket_url",
    "is_stub",
    "items_here",
    "local_checkpoint",
    "local_folder",
    "naming_urls",
    "require_client",
    "run_and_checkpoint",
    "url_of",
    "with_urls",
]
