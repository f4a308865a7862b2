"""The versions of other people's packages that resultbus is tested with."""

import re
from typing import NamedTuple

from .errors import warn


class Range(NamedTuple):
    """From the `oldest` version, which `make compat` tests, to any release of the `newest_major` one."""

    oldest: str
    newest_major: int


SUPPORTED = {
    "keras": Range("3.8", 3),
    "lightgbm": Range("4.1", 4),
    "lightning": Range("2.2", 2),
    "mlflow": Range("3.1", 3),
    "pykeen": Range("1.11", 1),
    "stable-baselines3": Range("2.4", 2),
    "transformers": Range("4.46", 5),
    "xgboost": Range("2.1", 3),
}
"""By the name under which pip installs the package."""


def check_version(package: str, version: str) -> None:
    """Warn if `version` of `package` is outside its supported range.

    It is no error, since much may work there, and a script that runs on such a version should go on running.
    """
    oldest, newest_major = SUPPORTED[package]
    found = _major_and_minor(version)
    if found and not _major_and_minor(oldest) <= found < (newest_major + 1,):
        warn(
            f"{package} {version} is not supported, so results may be wrong or lost; resultbus is tested with "
            f'{oldest} to {newest_major}.x. Install one with: pip install "{package}>={oldest},<{newest_major + 1}"'
        )


def _major_and_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
