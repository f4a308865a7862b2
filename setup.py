"""The source's folders stand at the repository's top, but install under one name. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # This file stands in the root package's folder. setuptools leaves it out of the wheel only if it knows its name.
    script_name="setup.py",
    package_dir={"resultbus": "."},
    packages=["resultbus", *(f"resultbus.{name}" for name in find_packages(exclude=["tests*"]))],
)
