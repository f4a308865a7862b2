"""The source's folders stand at the repository's top, but install under one name. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    package_dir={"resultbus": "."},
    packages=["resultbus", *(f"resultbus.{name}" for name in find_packages(exclude=["tests*"]))],
)
