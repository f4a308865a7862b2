"""constraints.txt is the lock from which the Makefile installs. `make lock` writes it."""

import re

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

LINES = (ROOT / "constraints.txt").read_text().splitlines()


def requirements():
    """All that pyproject.toml asks for, but for the extras and groups that only include others."""
    settings = tomli.loads((ROOT / "pyproject.toml").read_text())
    lists = [
        settings["build-system"]["requires"],
        settings["project"]["dependencies"],
        *settings["project"]["optional-dependencies"].values(),
        *settings["dependency-groups"].values(),
    ]
    found = [Requirement(entry) for entries in lists for entry in entries if isinstance(entry, str)]
    return [requirement for requirement in found if requirement.name != "resultbus"]


def applies(requirement, environment):
    return requirement.marker is None or requirement.marker.evaluate(environment)


def test_the_lock_names_no_host_no_path_and_no_local_build():
    """A version such as 2.13.0+cpu is on one index only, whereas 2.13.0 admits that build and the ordinary one."""
    comment_or_pin = re.compile(r"#[\w :]*|[\w.-]+==[\w.]+( ; [\w .'()<>=!*]+)?")
    assert [line for line in LINES if not comment_or_pin.fullmatch(line)] == []


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_lock_has_a_version_for_each_requirement(python, platform):
    environment = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": platform}
    pins = [Requirement(line) for line in LINES if not line.startswith("#")]
    locked = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins if applies(pin, environment)}
    unmet = []
    for requirement in requirements():
        version = locked.get(canonicalize_name(requirement.name))
        is_met = version is not None and requirement.specifier.contains(version, prereleases=True)
        if applies(requirement, environment) and not is_met:
            unmet.append(str(requirement))
    assert unmet == [], "run `make lock`"
