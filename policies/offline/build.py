"""Building a config's policies for a log that somebody else writes, or wrote."""

import time
from collections.abc import Mapping
from typing import Any, cast

from ...common.errors import ConfigError, located
from ...common.settings.capture import config_of
from ...common.settings.checks import Count, as_list, check_names, checked
from ...listeners.selection import MetricSelection
from ...trackers.backends.memory import UnrecordedTracker
from ..abilities import CatchesSignals
from ..base import Policy
from ..build import build_policies
from ..policy_set import CheckpointEntries, PolicySet
from ..stoppers.gate import Clock

POLICY_KEYS = ("monitor", "stop", "checkpoints")
# A run's whole config may be passed.
OTHER_KEYS = (
    "dir",
    "name",
    "tags",
    "trackers",
    "distributed",
    "mirror",
    "report_to_ray",
    "system_metrics",
    "resume",
    "from_checkpoint",
    "resume_items",
    "params",
)


def policies_outside_a_run(
    config: Mapping[str, Any], clock: Clock = time.monotonic
) -> tuple[UnrecordedTracker, PolicySet]:
    """The policies of `config`, and the tracker that they hear. A ready-made one is built again for that tracker."""
    check_names(config, [*POLICY_KEYS, *OTHER_KEYS])
    tracker, section = UnrecordedTracker(), config.get("checkpoints")
    with located("monitor"):
        monitor = None if config.get("monitor") is None else MetricSelection.of(config["monitor"])
    with located("checkpoints"):
        if not isinstance(section, Mapping | bool | None):
            raise ConfigError(
                f"expected a mapping of settings (save, keep, pending, background) or false, got {section!r}"
            )
        settings: Mapping[str, Any] = cast("Mapping[str, Any]", section) if isinstance(section, Mapping) else {}
        check_names(settings, CheckpointEntries._fields)
        checkpoints = None if section is False else _checkpoint_entries(**settings)
    policies = build_policies(tracker, monitor, _entries(config.get("stop")), checkpoints, clock)
    for stopper in policies.stoppers_that(CatchesSignals):
        stopper.signals = ()  # They would be this process's, and not the job's.
    return tracker, policies


@checked
def _checkpoint_entries(
    save: Any = None, keep: Any = None, pending: Count = 0, background: bool = False
) -> CheckpointEntries:
    return CheckpointEntries(
        None if save is None else _entries(save), None if keep is None else _entries(keep), pending, background
    )


def _entries(given: object) -> list[Any]:
    return [config_of(entry) if isinstance(entry, Policy) else entry for entry in as_list(given)]
