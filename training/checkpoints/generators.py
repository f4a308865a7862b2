"""The global random generators of Python, NumPy and torch."""


class GlobalGenerators:
    """Hears of the calls by which a script approaches its loop."""

    def note_read(self) -> None:
        """The script reads `run.resumed_step`."""

    def expect_loop(self) -> None:
        """The script has asked for `run.steps` or for a framework's callback."""
