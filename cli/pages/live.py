"""Keeping an open page current without a server.

A page from a file may fetch nothing, but it may load scripts from beside itself. So each part of the page is also a
script in a folder, and one small script there names the current ones. The page loads that every second.
"""

import json
import re
import time
from contextlib import suppress
from types import TracebackType
from urllib.parse import quote

from ...common.errors import ConfigError
from ...common.files import replace_file
from ...common.locks import Lock
from ...training.outputs import Output
from .page import Page, Part, write_page, writing

_INDEX = "index.js"
_LOCK = "resultbus.lock"
_OWN_FILE = re.compile(rf"part-\w+\.js|\.\w+\.partial|{_INDEX}")
# An open page catches up by itself. The file is rewritten for whoever copies it, and in case this process is killed.
_SECONDS_BETWEEN_FILES = 60
# A page may still be loading a part that has just been replaced.
_SECONDS_OF_GRACE = 10


class LivePage:
    """A context in which :meth:`show` updates the page. Afterwards that is one ordinary file, with the last state."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._folder = output.target.with_name(f"{output.target.name}.live")
        self._lock = Lock(self._folder / _LOCK)
        self._page: Page | None = None
        self._root = ""
        self._last_needed: dict[str, float] = {}
        self._written: tuple[str, float] | None = None
        """What the file shows, and since when."""

    def __enter__(self) -> "LivePage":
        with writing(self._output):
            names = {path.name for path in self._folder.iterdir()} if self._folder.is_dir() else set[str]()
            if self._folder.is_file() or (names and not any(name.startswith(_LOCK) for name in names)):
                raise ConfigError(f"{self._folder} is in the way; move it, or choose another --output", "--watch")
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire(0):
                problem = f"another `resultbus report` keeps {self._output.path} current; choose another --output"
                raise ConfigError(problem, "--watch")
            self._empty_folder()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if self._page is not None:
                write_page(self._output, self._page)
        finally:
            with suppress(OSError):
                self._empty_folder()
                self._lock.release()
                (self._folder / _LOCK).unlink(missing_ok=True)
                self._folder.rmdir()

    def show(self, page: Page | None) -> None:
        """Write the parts of `page` that are new. With None, just tell an open page that it is still current."""
        now = time.monotonic()
        with writing(self._output):
            if page is not None:
                self._write_parts(page, now)
                self._page = page
            replace_file(self._folder / _INDEX, f"announce({json.dumps(self._root)}, {time.time()});".encode())
        root, since = self._written or (None, now - _SECONDS_BETWEEN_FILES)
        if self._page is not None and root != self._root and now >= since + _SECONDS_BETWEEN_FILES:
            write_page(self._output, self._page, quote(self._folder.name, errors="surrogateescape"))
            self._written = (self._root, now)

    def _write_parts(self, page: Page, now: float) -> None:
        names = [part.name for part in page.parts]
        root = Part.of({"title": page.title, "body": page.body, "parts": names, **page.data})
        for name, script in (*page.parts, root):
            if name not in self._last_needed:
                replace_file(self._folder / f"part-{name}.js", script)
            self._last_needed[name] = now
        for name in [self._root, *(part.name for part in self._page.parts)] if self._page else ():
            self._last_needed[name] = now
        self._root = root.name
        for name in [name for name, when in self._last_needed.items() if when < now - _SECONDS_OF_GRACE]:
            del self._last_needed[name]
            with suppress(OSError):  # On Windows a browser may have it open.
                (self._folder / f"part-{name}.js").unlink()

    def _empty_folder(self) -> None:
        for path in self._folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                path.unlink()
