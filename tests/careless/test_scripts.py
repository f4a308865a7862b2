"""Whatever a script does, the result is right, or a call raises with nothing lost. `make careless` tries many more."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from careless.__main__ import MEMORY
from careless.folders import FolderPlayer, write_history
from careless.player import Player
from careless.scripts import write_script
from support import long

pytestmark = pytest.mark.filterwarnings("ignore::resultbus.trackers.ResultbusWarning")


@st.composite
def scripts(draw, write=write_script):
    return write(lambda choices: choices[draw(st.integers(0, len(choices) - 1))])


@pytest.mark.parametrize("share", [3, long(10)])
def test_a_script_gets_the_right_result_or_is_refused(share):
    @settings(max_examples=share * settings.default.max_examples)
    @given(scripts())
    def play(script):
        with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
            Player(script, Path(folder)).play()

    play()


@pytest.mark.parametrize("share", [0.25, long(1)])
def test_a_folder_of_runs_keeps_its_winners_and_its_future_jobs(share):
    @settings(max_examples=int(share * settings.default.max_examples))
    @given(scripts(write_history))
    def play(history):
        with tempfile.TemporaryDirectory(dir=MEMORY) as folder, patch("logging.Logger.handle"):
            FolderPlayer(history, Path(folder)).play()

    play()
