"""`make compat` is run seldom, so `make test` notices when one of its files has moved."""

import pytest

from compat import selections


@pytest.mark.parametrize("name", ["FRAMEWORKS", "MLFLOW", "POSTGRES", "RAY", "STACKS"])
def test_each_pattern_matches_files(name):
    assert selections.files(getattr(selections, name))


@pytest.mark.parametrize("pattern", ["trackers/test_gone*.py", "trackers"])
def test_a_pattern_that_matches_no_file_is_an_error(pattern):
    with pytest.raises(FileNotFoundError, match="no file matches tests/trackers"):
        selections.files([*selections.RAY, pattern])
