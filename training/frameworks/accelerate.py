"""The tracker for Accelerate's `log_with`."""

from collections.abc import Mapping
from typing import Any

from ...listeners.selection import log_numbers
from ...trackers.base import ResultTracker
from .finding import import_framework

tracking = import_framework("accelerate.tracking")


class RunLogger(tracking.GeneralTracker):
    """Passes on to the run what is given to `accelerator.log` and `init_trackers`. The run ends by itself."""

    name = "resultbus"
    requires_logging_directory = False

    def __init__(self, run: ResultTracker) -> None:
        self.tracker = run
        """The run, which `accelerator.get_tracker("resultbus", unwrap=True)` gives."""

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self.tracker.log_params(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: object) -> None:
        """Numbers become metrics, and texts become texts."""
        log_numbers(self.tracker, values, step)
        for key, value in values.items():
            if isinstance(value, str):
                self.tracker.log_text(key, value, step)

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: object) -> None:
        """Each value is an image or a batch of them, as for Accelerate's own trackers."""
        for key, value in values.items():
            self.tracker.log_image(key, value, step)
