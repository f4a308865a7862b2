"""Opening a page in a real browser, and using it with the mouse and the keyboard."""

import base64
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from . import wait_for

_NAMES = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --disable-smooth-scrolling --remote-debugging-pipe --window-size=1280,1000"
)
# What the page shows. Before printing, it draws the charts that are out of sight too.
_PROBE = """(() => {
  dispatchEvent(new Event('beforeprint'));
  const seen = selector => [...document.querySelectorAll(selector)].filter(node => node.checkVisibility());
  const texts = selector => seen(selector).map(node => node.textContent);
  const plots = seen('.js-plotly-plot');
  const charts = plots.map(chart => chart.data.flatMap((trace, index) => trace.visible === 'legendonly' ? [] : [{
    x: [...trace.x], y: [...trace.y], symbol: trace.marker?.symbol ?? null, name: trace.name,
    colour: trace.line?.color ?? null, is_band: Boolean(trace.fill),
    is_drawn: chart.querySelector(`.trace${chart._fullData[index].uid} path, .barlayer .trace path`) !== null,
  }]));
  return {charts, title: document.title, headings: texts('h1, h2, h3'), cells: texts('td'), code: texts('pre'),
    labels: texts('.legendtext, .ytitle'), elements: document.querySelectorAll('img, b, svg a[*|href]').length,
    images: seen('figure img').map(image => [image.naturalWidth, image.naturalHeight]), captions: texts('figcaption'),
    tables: seen('table').map(({rows}) => [...rows].filter(row => !row.hidden).map(
      ({cells}) => [...cells].map(cell => cell.textContent))),
    ranges: plots.map(chart => chart.layout.yaxis.range), x_ranges: plots.map(chart => chart.layout.xaxis.range),
    buttons: texts('.scales button'), remarks: texts('p, output'),
    loaded: performance.getEntriesByType('resource').length};
})()"""


class Tab:
    """Speaks the DevTools protocol over two pipes. An error in the page's script fails the test."""

    def __init__(self, commands, answers):
        self._commands, self._answers = commands, answers
        self._numbers = itertools.count()
        self._unread = b""
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        self._commands.write(json.dumps({"id": number, "method": method, "params": params, **self._session}).encode())
        self._commands.write(b"\0")
        while True:
            while b"\0" not in self._unread:
                more = self._answers.read(1 << 20)
                assert more, "the browser has ended"
                self._unread += more
            message, _, self._unread = self._unread.partition(b"\0")
            answer = json.loads(message)
            assert answer.get("method") != "Runtime.exceptionThrown", answer
            if answer.get("id") == number:
                assert "error" not in answer, answer
                return answer["result"]

    def open(self, page):
        self.run("window.isLeft = true")
        self.call("Page.navigate", url=Path(page).absolute().as_uri())
        wait_for(lambda: self.run("!window.isLeft && document.readyState === 'complete'"))

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def look(self):
        """What the page shows, once it has answered the last input."""
        self.run("new Promise(resolve => setTimeout(resolve, 50))")
        return self.run(_PROBE)

    def place(self, selector, text=None, across=0.5, down=0.5):
        """A point of the first element that matches, and has this `text`. It is scrolled into sight."""
        return self.run(
            f"""(() => {{
            const text = {json.dumps(text)};
            const node = [...document.querySelectorAll({json.dumps(selector)})].find(
              each => text === null || each.textContent === text);
            node.scrollIntoView({{block: node.closest('form') ? 'nearest' : 'center', inline: 'nearest'}});
            const {{left, top, width, height}} = node.getBoundingClientRect();
            return {{x: left + {across} * width, y: top + {down} * height}};
            }})()"""
        )

    def click(self, selector, text=None, across=0.5):
        point = self.place(selector, text, across)
        self.drag(point, point)

    def drag(self, start, end):
        moves = [("mouseMoved", start), ("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)]
        for number, (kind, point) in enumerate(moves):
            button = {"button": "left", "buttons": int(number < 3), "clickCount": 1} if number else {}
            self.call("Input.dispatchMouseEvent", type=kind, **point, **button)

    def type(self, selector, text):
        """Replace what a field holds."""
        self.run(f"document.querySelector({json.dumps(selector)}).select()")
        self.call("Input.insertText", text=text or " ")

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def browsing():
    """A tab in Chromium, which can resolve no host name."""
    browser = next(filter(None, map(shutil.which, _NAMES)), None)
    assert browser, "install Chromium or Chrome, or name one in CHROMIUM"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags = [*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)  # It refuses to start as root otherwise.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", browser, *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                yield Tab(process.stdin, process.stdout)
            finally:
                process.terminate()


def opened(page, clicks=()):
    """What `page` shows after `clicks` on the headings of its tables."""
    with browsing() as tab:
        tab.open(page)
        for heading in clicks:
            tab.click("th", heading)
        return tab.look()
