"""Whatever a script does, the result is right, or a call raises with nothing lost. `make careless` tries many more."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from careless.__main__ import MEMORY
from careless.player import Player
from careless.scripts import write_script


@st.composite
def scripts(draw):
    return write_script(lambda choices: choices[draw(st.integers(0, len(choices) - 1))])


@pytest.mark.filterwarnings("ignore::resultbus.trackers.ResultbusWarning")
@settings(max_examples=10 * settings.default.max_examples)
@given(scripts())
def test_a_script_gets_the_right_result_or_is_refused(script):
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        Player(script, Path(folder)).play()
