"""The stoppers, by config name."""

from ..trackers.common.resolver import Resolver
from .base import Stopper
from .early_stopping import EarlyStopping

stopper_resolver: Resolver[Stopper] = Resolver("stopper", Stopper, {"early_stopping": EarlyStopping})
