from importlib.metadata import version

import pytest

import resultbus
from resultbus import training
from resultbus.common.settings.classes import classpath_of
from support import run_python


def test_it_gives_the_main_names_and_the_version():
    assert (resultbus.start, resultbus.restore, resultbus.Run) == (training.start, training.restore, training.Run)
    assert resultbus.__version__ == version("resultbus")
    assert set(resultbus.__all__) <= set(dir(resultbus))
    with pytest.raises(AttributeError, match="no attribute 'Checkpoint'"):
        _ = resultbus.Checkpoint


def test_importing_it_loads_no_layer_and_no_dependency():
    script = "import sys, resultbus; print(*sorted(n for n in sys.modules if n.startswith(('resultbus', 'pydantic'))))"
    assert run_python(script).stdout.split() == ["resultbus"]


def test_using_it_changes_no_stored_classpath():
    assert classpath_of(resultbus.Run) == "resultbus.training.Run"
