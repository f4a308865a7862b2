"""The callbacks and the logger for Lightning. This imports it under whichever of its two names the script uses."""

import sys

from ..finding import import_framework

# A Trainer takes only the callbacks of its own package.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl = import_framework("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")
torch = import_framework("torch")

_connectors = pl.trainer.connectors
# All that the callbacks wrap or read, and that is not public.
INTERNALS = {
    pl.Trainer: "_checkpoint_connector _logger_connector _signal_connector",
    pl.strategies.Strategy: "_optimizers",
    pl.strategies.FSDPStrategy: "_load_raw_module_state",
    _connectors.callback_connector._CallbackConnector: "_validate_callbacks_list",
    _connectors.checkpoint_connector._CheckpointConnector: (
        "_parse_ckpt_path _hpc_resume_path _restore_modules_and_callbacks restore_training_state dump_checkpoint"
    ),
    _connectors.logger_connector._LoggerConnector: "_callback_metrics",
    _connectors.signal_connector._SignalConnector: "received_sigterm teardown",
    _connectors.logger_connector.result._ResultMetric: "is_tensor meta value cumulated_batch_size",
    pl.loops._FitLoop: (
        "on_run_end epoch_progress _restarting _data_fetcher _combined_loader _combined_loader_states_to_load"
    ),
    pl.loops.fetchers._DataFetcher: "fetched",
    pl.utilities.CombinedLoader: "_load_state_dicts",
    pl.loops._TrainingEpochLoop: "on_run_start on_advance_end val_loop batch_progress _results _should_check_val_epoch",
    pl.loops.progress._Progress: "increment_completed",
    pl.callbacks.StochasticWeightAveraging: "_average_model _initialized _scheduler_state",
    pl.callbacks.LearningRateFinder: "_attr_name",
    pl.callbacks.BatchSizeFinder: "_batch_arg_name",
}
if hasattr(pl.callbacks, "EMAWeightAveraging"):  # From Lightning 2.6 on.
    INTERNALS[pl.callbacks.WeightAveraging] = "_average_model"
    INTERNALS[pl.loops._FitLoop] += " _resuming_from_checkpoint reset_restart_stage"
    INTERNALS[pl.loops._TrainingEpochLoop] += " _skip_next_val"


def class_named(instance: object, name: str) -> type | None:
    """The class of that name among those of `instance`. It serves both packages, and versions that lack it."""
    return next((cls for cls in type(instance).__mro__ if cls.__name__ == name), None)
