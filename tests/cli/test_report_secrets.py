"""What the report shows of texts that were stored before their secret was known."""

from pathlib import Path

from resultbus.training import start
from support.cli import resultbus


def test_it_masks_texts_and_cells(monkeypatch):
    with start({"dir": "run", "trackers": []}) as run:
        run.log_metrics({"loss": 1})
        run.log_text("text", "a text with known-only-later")
        run.log_table("table", [{"cell": "a cell with known-only-later"}])
    monkeypatch.setenv("MY_TOKEN", "known-only-later")
    resultbus("report", "run", "-o", "page.html")
    page = Path("page.html").read_text("utf-8")
    assert ("a text with ***" in page, "a cell with ***" in page, "known-only" in page) == (True, True, False)
