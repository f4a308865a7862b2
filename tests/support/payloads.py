"""Objects whose unpickling leaves a harmless mark: the folder `ran`, in the test's working directory."""

import os
from pathlib import Path


class Call:
    """Unpickling it calls `function`, and gives the result a `state` if there is one."""

    def __init__(self, function, *args, state=None):
        self._reduced = function, args, state

    def __reduce__(self):
        return self._reduced


def payload():
    return Call(os.makedirs, "ran", 0o777, True)


def has_run():
    return Path("ran").exists()
