"""`make lint` finds each kind of import cycle, and nothing else."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.logs import write

pytestmark = pytest.mark.heavy  # Only `make test` installs import-linter.

SETTINGS = """
[tool.importlinter]
root_package = "planted"
contract_types = ["no_cycles: import_cycles.NoCycles"]
contracts = [{ name = "No cycles", type = "no_cycles" }]
"""


def lint(modules):
    write("pyproject.toml", SETTINGS)
    for name, source in ({"__init__": ""} | modules).items():
        write(f"planted/{name}.py", source)
    return subprocess.run([Path(sys.executable).with_name("lint-imports")], capture_output=True, text=True)


@pytest.mark.parametrize(
    "modules",
    [
        {"a": "from . import b", "b": "from . import a"},
        {"a": "from .b import x", "b": "if TYPE_CHECKING:\n from .c import y", "c": "def y():\n from .a import x"},
        {"a/__init__": "from .inner import x", "a/inner": "from . import y"},
    ],
    ids=["direct", "late, and through a third", "through the package"],
)
def test_a_cycle_is_named(modules):
    done = lint(modules)
    assert done.returncode == 1
    assert "-> planted.a\n" in done.stdout


def test_a_way_back_into_the_same_folder_is_no_cycle():
    modules = {"a/__init__": "from .high import x", "a/high": "from . import low\nfrom .. import b", "a/low": ""}
    done = lint(modules | {"b": "from .a.low import y"})
    assert done.returncode == 0, done.stdout
