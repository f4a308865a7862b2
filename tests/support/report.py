"""What the report reads of a log, without making the page."""

from resultbus.cli.pages.shown_run import Reading, ShownRun


def shown_run(source, policies=None):
    run = ShownRun(str(source), Reading({}, None, "step", policies, ()), buckets=1000)
    run.refresh(final=True)
    assert run.error is None
    return run


def drawn(run, key):
    """The points of a curve."""
    line = run.curves.line(key)
    return list(zip(line.xs.tolist(), line.values.tolist(), strict=True))
