"""Listeners: they subscribe to a tracker, or attach to a foreign logger, and follow one metric for a policy."""

from .adapter import ResultListenerAdapter
from .loggers.attach import attach
from .loggers.tracker import describe_logger
from .logs.base import LogError
from .logs.frame import read_metrics
from .logs.reading import follow_log, read_log
from .logs.runs import read_runs
from .selection import MetricSelection, MissingMetricError
from .view import MetricView

__all__ = [
    "LogError",
    "MetricSelection",
    "MetricView",
    "MissingMetricError",
    "ResultListenerAdapter",
    "attach",
    "describe_logger",
    "follow_log",
    "read_log",
    "read_metrics",
    "read_runs",
]
