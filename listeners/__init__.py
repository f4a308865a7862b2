"""Listeners: they subscribe to a tracker's bus and keep what policies need to know about one metric."""

from .adapter import ResultListenerAdapter
from .missing import MissingMetricError
from .selection import MetricSelection

__all__ = ["MetricSelection", "MissingMetricError", "ResultListenerAdapter"]
