"""Building a config's policies for a log that somebody else writes, or wrote."""

import time
from collections.abc import Mapping
from typing import Any

from ...common.settings.capture import config_of
from ...trackers.backends.memory import UnrecordedTracker
from ..abilities import CatchesSignals
from ..base import Policy
from ..build import build_policies
from ..config import PolicyConfig, read_as
from ..policy_set import PolicySet
from ..stoppers.gate import Clock

POLICY_KEYS = ("monitor", "stop", "checkpoints")


def policies_outside_a_run(
    config: Mapping[str, Any], clock: Clock = time.monotonic
) -> tuple[UnrecordedTracker, PolicySet]:
    """The policies of `config`, and the tracker that they hear. A ready-made one is built again for that tracker."""
    given = read_as(PolicyConfig, config)
    checkpoints = given.checkpoints
    if checkpoints is not False:
        lists = {"save": _as_configs(checkpoints.save), "keep": _as_configs(checkpoints.keep)}
        checkpoints = checkpoints.model_copy(update=lists)
    rebuilt = given.model_copy(update={"stop": _as_configs(given.stop), "checkpoints": checkpoints})
    tracker = UnrecordedTracker()
    policies = build_policies(rebuilt, tracker, clock)
    for stopper in policies.stoppers_that(CatchesSignals):
        stopper.signals = ()  # They would be this process's, and not the job's.
    return tracker, policies


def _as_configs(entries: list[Any] | None) -> list[Any] | None:
    if entries is None:
        return None
    return [config_of(entry) if isinstance(entry, Policy) else entry for entry in entries]
