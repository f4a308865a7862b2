"""Checking a config as `start` would, while starting nothing and writing nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import ConfigError, located
from ..policies.policy_set import PolicySet
from ..trackers.backends.memory import MemoryTracker
from ..trackers.factory import try_trackers
from ..trackers.mirror.client import is_bucket_url, require_client
from .checkpoints.loader import Loader
from .config.models import RunConfig, params_of, policies_of
from .config.record import as_record
from .folder import RunFolder, check_template, require_whole_journal


@dataclass(frozen=True)
class Preflight:
    """A valid config's record and policies, and what would keep it from starting here and now."""

    record: dict[str, Any]
    policies: PolicySet
    obstacles: list[ConfigError]


def preflight(config: RunConfig, params: type | None) -> Preflight:
    """Check `config`, or raise `ConfigError`. A taken folder or a missing checkpoint is an obstacle, and no error."""
    policies = policies_of(config, MemoryTracker())
    record = as_record(config, params_of(config, params), policies)
    with located("dir"):
        check_template(Path(config.dir), resume=config.resume)
    with located("trackers"):
        require_whole_journal(try_trackers(config.trackers), Path(config.dir))
    is_from_bucket = is_bucket_url(config.from_checkpoint)
    if config.mirror or is_from_bucket:
        require_client()  # The store itself is not asked: the machine that checks may have no access to it.
    try:
        with located("dir"):
            folder = RunFolder(Path(config.dir), resume=config.resume)
        if config.from_checkpoint and not is_from_bucket and not folder.has_journal:
            Loader.of_other_run(config.from_checkpoint, config.resume_items, folder.path)
    except ConfigError as obstacle:
        return Preflight(record, policies, [obstacle])
    return Preflight(record, policies, [])
