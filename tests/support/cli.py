"""Running the `resultbus` command in this process, which is seconds quicker than starting one."""

import io
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from resultbus.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def resultbus(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["resultbus", *map(str, arguments)]),
        patch.object(sys, "path", list(sys.path)),
        patch.object(warnings, "formatwarning"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert ended.value.code == status, err.getvalue()
    return Outcome(status, out.getvalue(), err.getvalue())
