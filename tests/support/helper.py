"""Reaching into the helper process, and finding it."""

import importlib
import threading
from contextlib import suppress

import psutil

from resultbus.trackers.delivery import commissions


def replace(module, name, value):
    """Returns what it has replaced. It is called in the helper."""
    module = importlib.import_module(module)
    before = getattr(module, name)
    setattr(module, name, value)
    return before


def refuse(*_):
    raise PermissionError


def hang(*_):
    threading.Event().wait()


def own_helper():
    return psutil.Process(commissions._helper._process.pid)


def helpers_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] if "delivery.helper" in " ".join(child.cmdline()) else []
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
