"""The driver, through which a framework's callback runs a run's loop."""

import math
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ...common.errors import ConfigError, FailureReporter, StepError
from ...common.manifest import CheckpointError, Manifest
from ...common.text import letters
from ...listeners.loggers.patching import intercept
from ...listeners.selection import log_numbers, warn_of_absence
from ...policies.base import CatchesSignals, with_named_members
from ...trackers.events import RunEnded
from ...trackers.values import STEP_LIMIT, to_params
from ..checkpoints.items import FrameworkSaver
from ..checkpoints.writing import is_taking_snapshot, save_with_torch
from ..loop import Loop, Phase
from ..rollbacks import FrameworkWeights
from ..run import Run
from .internals import wrap_method

_TRAINED = "trained"
# The earlier fits of this process in each run folder. A loop over folds may start the run anew for each.
_fits: dict[Path, list[object]] = {}


class LoopDriver:
    """What `run.callback(name)` gives to a framework's callback. It takes the place of `run.steps`.

    The callback calls :meth:`register` and :meth:`begin` when training starts, :meth:`log` and :meth:`decide` for each
    step, and :meth:`end` when training is over. With several ranks, each rank makes the same calls.
    """

    def __init__(self, name: str, run: Run[Any], loop: Loop) -> None:
        policies = loop.policies
        self.run = run
        """The run, for all that is not about the loop: `log_params`, `attach`, `stage`, `stop` and so on."""
        self.monitored_keys = policies.monitored_keys
        """The keys that decisions depend on. These have to be logged at every step at which they have a value."""
        self.followed_keys = policies.followed_keys
        """Internal. Those, and the keys that alerts read."""
        self.has_stoppers = bool(policies.stoppers)
        """Whether the config has anything under `stop`."""
        self.saves_checkpoints = policies.checkpoints is not None
        """False under ``checkpoints: false``."""
        self._name = name
        self._loop = loop
        self._policies = policies
        self._registry = loop.registry
        self._timekeeper = loop.timekeeper
        self._awaited_keys = set(policies.monitored_keys - policies.keys_with_deadline)
        self._first_step = 1
        self._expected_step: int | None = None
        self._optimizers = f"{name}/optimizers"
        self._is_fit_new = False
        """From :meth:`register` until the fit begins to train, or is found to have nothing to train."""
        self._last_step: int | None = None
        self._length: dict[str, Any] = {}

    @property
    def step(self) -> int:
        """The latest step that has begun, or else the one from which the run resumes."""
        return self._loop.step

    @property
    def is_training(self) -> bool:
        """Whether this driver has begun the loop, and it has not ended."""
        return self._loop.driver is self

    @property
    def is_pausing(self) -> bool:
        """Whether the run has stopped so as to go on in another job, as after a preemption."""
        return self._loop.is_pausing

    def resume_path(self, file_name: str = "") -> Path | None:
        """In a resumed run, the folder that the framework saved last, or a file in it. Otherwise None."""
        checkpoint = self._registry.started_from
        return checkpoint.path / self._name / file_name if checkpoint and self._registry.is_own else None

    def latest_folder(self) -> Path | None:
        """Internal. The folder that the framework has saved at the run's `step`, in this job or an earlier one."""
        self._loop.checkpoints.wait()
        checkpoint = self._loop.checkpoints.of_step(self.step)
        return checkpoint.path / self._name if checkpoint else None

    @property
    def stops_early(self) -> bool:
        """Internal. Whether a stopper of the config counts patience, so that the script expects the best model."""
        return any("patience_left" in dir(each) for each in with_named_members(self._policies.stoppers))

    @property
    def blowup_keys(self) -> set[str]:
        """Internal. The keys that a `blowup` watches, but not those that decide the best. Log them at every step."""
        policies = self._policies
        return policies.keys_judged_singly - {view.selection.key for view in policies.deciding_views}

    def register(
        self,
        save: Callable[[Path], object],
        load: Callable[[Path], object],
        *,
        all_ranks: bool = False,
        training_only: Collection[str] = (),
        shrink: Callable[[Path, Path], object] | None = None,
        hold: Callable[[], Callable[[Path], object]] | None = None,
    ) -> bool:
        """Make the framework's own save part of each checkpoint. The first arguments are those of a `Saver`.

        `load` serves `run.restore` and `from_checkpoint`. Returns whether it has just loaded another run's weights.

        The next two serve a keeper with ``items: [model]``. `training_only` has patterns of the names in the folder
        that `load` can do without. ``shrink(folder, smaller)`` writes into the empty folder `smaller` a version of each
        file that holds the weights among other things, under the same name. It may be called from another thread.

        `hold` is for steps that are quicker than a save. It returns a `save` that writes the model as it is now, even
        after more training. A new best is then held for a second, and written only if no better one has come.
        """

        def save_something(folder: Path) -> None:
            save(folder)
            if self.run.is_main and all(any(map(entry.match, training_only)) for entry in folder.iterdir()):
                problem = f"{self._name} had written nothing when its save returned, so there is no checkpoint"
                raise CheckpointError(f"{problem}; if it saves in the background, turn that off")

        self._is_fit_new = True
        return self._registry.register_framework(
            self._name, FrameworkSaver(save_something, load, all_ranks, training_only, shrink, hold)
        )

    def allow_rollbacks(self, load: Callable[[Path], object], parts: Callable[[], Sequence[Any]]) -> bool:
        """Let `recover` work, which :meth:`begin` refuses otherwise. Returns whether the config has that key.

        `load` gets a folder that `save` has filled, and loads the weights and the optimizers' state from it, but not
        the step, the schedule or the data's position. `parts` gives the torch modules and optimizers that it fills.
        """
        if self._loop.rollbacks:
            self._loop.rollbacks.framework = FrameworkWeights(load, parts)
        return bool(self._loop.rollbacks)

    @property
    def is_taking_snapshot(self) -> bool:
        """Whether the `save` that is under way is for a background save."""
        return is_taking_snapshot()

    def save_with_torch(self, state: object, path: Path, **options: Any) -> None:
        """`torch.save` for use inside `save`. In a background save it takes a snapshot, and fills the file later."""
        save_with_torch(state, path, **options)

    def note_optimizers(self, *built: object) -> list[Any]:
        """Take in the torch optimizers and schedulers before the framework loads them. Returns the optimizers' rates.

        Repeating it for the same objects is harmless, also after the load.
        """
        self._registry.settings.note(self._optimizers, built)
        return self._registry.settings.rates(self._optimizers)

    def apply_new_settings(self, steps_done: int) -> None:
        """Once the framework has resumed after `steps_done` steps, give the optimizers what the script has changed."""
        checkpoint = self._registry.started_from
        if checkpoint is not None and self._registry.is_own and steps_done == self.step == checkpoint.step:
            self._registry.settings.merge([self._optimizers], Manifest.read(checkpoint.location), "resume")

    def require_new_rate(self, setting: str, advice: str) -> None:
        """Internal. Raise if a param that is named like a learning rate has changed, but `setting` has not."""
        if self._registry.settings.has_new_rate() and setting not in self._loop.experiment.changed_params:
            raise ConfigError(f"the params have a new learning rate, but {self._name} has loaded the old one; {advice}")

    def ask_for(self, last_step: int | None, *settings: str) -> None:
        """Say how long this fit is to be: up to `last_step` if that is known, and as these of its `settings` say."""
        recorded = self._loop.experiment.record.settings
        self._last_step = last_step
        self._length = {key: recorded[key] for key in settings if key in recorded}

    def can_train(self) -> bool:
        """Whether the run has yet to stop. :meth:`begin` asks too; this is for a framework that must know earlier.

        Where that is false, it raises `StepError` for a second fit of this process.
        """
        stop = self._loop.stop_before_training()
        cleaned_step = self._registry.cleaned_step
        if stop is None and cleaned_step is None:
            return True
        if stop is None and self._asks_for_more(cleaned_step or 0):
            self._registry.require_trainable()
        self._train_nothing()
        return False

    def _asks_for_more(self, last_step: int) -> bool:
        """Whether this fit is longer than the run's, which has ended at `last_step`, perhaps by its own stopper."""
        precedent = self._loop.experiment.precedent
        logged: Mapping[str, Collection[str]] = precedent.logged if precedent else {}
        earlier = {key: max(map(_as_limit, logged[key])) for key in self._length if key in logged}
        is_longer = any(_as_limit(self._length[key]) > limit for key, limit in earlier.items())
        return is_longer if self._last_step is None else self._last_step > last_step and (is_longer or not earlier)

    def _train_nothing(self) -> None:
        """A requeued job goes on quietly, past as many phases as it has. A fold that repeats a fit is refused."""
        loop, stop = self._loop, self._loop.stop
        is_new, self._is_fit_new = self._is_fit_new, False
        loop.had_no_steps_left = self.step > 0 and (self._last_step is None or self._last_step >= self.step)
        loop.end()
        earlier = _fits.setdefault(self.run.dir.resolve(), [])
        if self.is_pausing or not self.step:
            return
        if _TRAINED in earlier or (is_new and self._length in earlier):
            why = f"has stopped at step {stop.step} ({stop.reason})" if stop else f"is at step {self.step} already"
            raise second_fit(self.run.dir, why)
        if self._length:
            earlier.append(self._length)

    def begin(
        self, steps_done: int, how_to_resume: str, *, is_finished: bool = False, expected_step: int | None = None
    ) -> bool:
        """Begin the loop after `steps_done` steps. Returns False if the run has stopped, or if it `is_finished`.

        If the run is further than the framework, this raises a `ConfigError` that says to pass `how_to_resume`.
        `expected_step` is where the framework means to end, from which `resultbus ls` tells the progress.
        """
        self.run.start_run()  # Refuses a run that has ended.
        if self._loop.is_under_run_steps:
            raise RuntimeError("the run is in a loop already; a framework's callback replaces run.steps()")
        if self._loop.phase is Phase.RUNNING:
            self._loop.end(is_cut_short=True)  # Most frameworks tell their callbacks nothing of an exception.
        self._registry.reach_checkpoint(trains_on=True)
        if not steps_done:
            self.require_fresh_start(how_to_resume)
        if not self.can_train():
            return False
        if is_finished:
            self._train_nothing()
            return False
        if steps_done < self.step or (steps_done > self.step and self._loop.step_was_chosen):
            raise self._not_resumed(steps_done, how_to_resume)
        self._first_step = steps_done + 1
        self._is_fit_new = self._loop.had_no_steps_left = False
        _fits.pop(self.run.dir.resolve(), None)
        self._expected_step = (
            None if expected_step is None or not 0 < expected_step < STEP_LIMIT else int(expected_step)
        )
        self._loop.begin(self._first_step, None, self, expected=self._expected_step)
        return True

    def require_fresh_start(self, how_to_resume: str) -> None:
        """Internal. Raise if the run has a checkpoint to go on from, or the script would get an untrained model."""
        if self.step and self.resume_path() is not None:
            raise self._not_resumed(0, how_to_resume)

    def _not_resumed(self, steps_done: int, how_to_resume: str) -> ConfigError:
        problem = f"the run is at step {self.step}, but {self._name} starts from step {steps_done}"
        return ConfigError(f"{problem}; to go on, pass {how_to_resume}")

    def is_new(self, setting: str, value: object) -> bool:
        """Internal. Whether an earlier job has recorded another `value` for one of the framework's settings."""
        precedent = self._loop.experiment.precedent
        return precedent is not None and precedent.record.settings.get(setting, value) != value

    def enter(self, step: int) -> None:
        """Count what is logged from now on at `step`. What a framework trains after the run's stop does not count."""
        if self.is_training and self.run.stop is not None and step > self.step:
            self.end()
        if self.is_training:
            self._loop.enter(step)

    def log(self, metrics: Mapping[str, Any], step: int, *, charted_at: int | None = None) -> None:
        """Log the numbers among `metrics` at `step`, or draw them at `charted_at` if that is given.

        Only values of a step of training count for decisions. So an evaluation before training is recorded, but is no
        rival of the best checkpoint: a framework could not have saved it.
        """
        step = step or self._registry.cleaned_step or 0  # The framework has had nothing to count on from.
        is_baseline = self.is_training and step < self._first_step
        if self.is_training and not is_baseline:
            self.enter(step)
        elif not self._loop.is_under_run_steps:
            self._loop.end()
        self._loop.values.replaceable_keys.update(self.monitored_keys.intersection(metrics))
        self._awaited_keys -= log_numbers(self.run, metrics, step if charted_at is None else charted_at)
        if self._loop.phase is not Phase.RUNNING:
            self._loop.means.log_own()
        if is_baseline:
            self._loop.begin(self._first_step, None, self, expected=self._expected_step)

    def log_settings(self, find: Callable[[], Mapping[str, Any]], free: Collection[str] = ()) -> None:
        """Record what `find` says that the framework knows of this training. Call it in each job, before :meth:`begin`.

        Raises `ConfigError` if the run was trained with other settings, but for those that match a pattern among `free`
        or the config's `may_change`. They are logged as params, where the user's own win. Those of rank 0 count, and a
        failure of `find` is only reported.
        """

        def read() -> dict[str, Any]:
            try:
                return to_params(find(), None)
            except Exception as error:
                FailureReporter(f"Reading the settings of {self._name}")(error)
                return {}

        self._loop.experiment.add_settings(self._loop.ranks.from_main("reading the settings", read), self._name, free)

    def forget_means(self) -> None:
        """Drop what `run.average` has got since the last decision, as after an evaluation that is only a trial."""
        self._loop.means.forget_open()

    def check_evaluation(self) -> None:
        """Call this when all values of an evaluation are logged. The first time, it warns of a missing monitored key.

        Without any evaluation, call it when the training values have been logged for the first time.
        """
        if self._awaited_keys and self.is_training and not self._loop.late_scores.is_used:
            awaited, self._awaited_keys = self._awaited_keys, set[str]()
            for key in sorted(awaited.difference(self.run.last_steps, self._loop.means.open_keys)):
                warn_of_absence(self.run, key, self.run.last_steps)

    def expect_no_evaluation(self, prefix: str, advice: str, *, is_sure: bool) -> None:
        """Internal. Say that the framework will not evaluate, in case a monitored key starts with the `prefix` of that.

        Unless that `is_sure`, the user's own code may evaluate in its place.
        """
        for key in sorted(() if self._loop.late_scores.is_used else self._awaited_keys):
            if key.startswith(prefix):
                problem = f"{self._name} is not set to evaluate, so the monitored metric {key!r} will decide nothing"
                if is_sure:
                    raise ConfigError(f"{problem}; {advice}, or give the monitor `expect_within`")
                self.run.warn_once(("look-alike", key), f"{problem}; {advice}")

    def require_name_of_loss(self, name: str) -> None:
        """Internal. Raise if a `blowup` waits for ``train/loss`` or the like, which the framework calls `name`."""
        for key in sorted(self.blowup_keys - self._policies.keys_with_deadline):
            if letters(key) in ("trainloss", "trainingloss"):
                raise ConfigError(
                    f"`blowup` watches {key!r}, but {self._name} logs the training loss as {name!r}; monitor that key. "
                    f"If you log {key!r} yourself, give the monitor `expect_within`"
                )

    def decide(self, step: int, *, final: bool = False, inside_epoch: bool = False) -> bool:
        """Save `step` if it is due or `final`, and say whether training must end. It may be repeated as values come.

        `inside_epoch` keeps a timer with ``interval: epoch`` from stopping here.
        """
        self.enter(step)
        if self.is_training:
            self._timekeeper.set_inside_epoch(inside_epoch)
            self._loop.end_step(step, final=final, announce=False)
        return self.run.stop is not None

    def plan(self, *, final: bool = False, inside_epoch: bool = False) -> bool:
        """Like :meth:`decide` for the step under way, for a framework that can save only at a moment of its own.

        Returns whether the step has to be saved: call ``run.checkpoint(step, force=True)`` at that moment. `run.stop`
        says whether training must end.
        """
        if not self.is_training or self.run.loop_step is None:
            return False
        self._timekeeper.set_inside_epoch(inside_epoch)
        is_due = self._loop.plan(self.step, final=final)
        if not is_due:
            self._loop.checkpoints.rescore(self.step)
        return is_due

    def leave(self) -> None:
        """Say that the step under way is done, so that the console prints it now and not when the next one begins."""
        self._loop.leave()

    def end(self, *, save: bool = True) -> None:
        """End the loop after its last step, which is saved unless `save` is false. Repeating it is harmless.

        A fit that ends without :meth:`begin` has found nothing left to train.
        """
        if not self.is_training:
            if self._is_fit_new and self.can_train():
                self._train_nothing()
            return
        if save and self.run.loop_step is not None:
            self._loop.end_step(self.step, final=True)
        self._loop.raise_postponed()
        self._loop.leave()
        if save:
            self._loop.await_scores()
        self._loop.end()
        if not self.is_pausing:
            _fits[self.run.dir.resolve()] = [_TRAINED]

    def skip_fit(self, how_to_resume: str, steps_done: int) -> None:
        """Internal. Train nothing, since the framework's own stopper has ended this fit in an earlier job."""
        self.ask_for(self.step)
        self.begin(steps_done, how_to_resume, is_finished=True)

    def abandon(self) -> None:
        """End the loop after an exception. The step under way is neither decided on nor saved."""
        self._is_fit_new = False
        if self.is_training:
            self._loop.end(is_cut_short=True)

    def retake_signals(self) -> set[signal.Signals]:
        """Take back the signals of the run's stoppers from a framework that has installed its own handlers."""
        stoppers = self._policies.stoppers_that(CatchesSignals)
        for stopper in stoppers:
            stopper.listen()
        return {number for stopper in stoppers for number in stopper.signals}

    def time_calls(self, owner: object, method: str, stage_of: Callable[[Any], str | None] | None = None) -> None:
        """Until the run ends, count the time in a method of `owner` as evaluation, for a framework with no such hook.

        By default that is ``validate`` during training and ``test`` after it. `stage_of` can name the stage for the
        object whose method is called, or give None for one that is not this run's. Prefer an `owner` that is one
        object: a class or a module is patched for the whole process.
        """

        def interceptor(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            usual_stage = "validate" if self.is_training else "test"
            stage = usual_stage if stage_of is None else stage_of(args[0])
            with self._timekeeper.stage(stage) if stage else nullcontext():
                return function(*args, **kwargs)

        if self._timekeeper.timers:
            undo = ExitStack()
            patch = intercept if isinstance(owner, type | ModuleType) else wrap_method
            undo.callback(patch(owner, method, interceptor))
            undo.enter_context(self.run.bus.subscribe(lambda _: undo.close(), RunEnded))

    def warn_of_rival(self, setting: str) -> None:
        """Warn that `setting`, the framework's own early stopping, would race with the run's stoppers."""
        if self.has_stoppers:
            message = f"{setting} can end training before the run's `stop` does, and gives no reason; use only one"
            self.run.warn_once(("rival", setting), message)

    def require_same_ranks(self, count: int) -> None:
        """Raise unless the run was started in each of the `count` processes in which the framework trains."""
        size = self._loop.ranks.size
        if count != size:
            raise ConfigError(
                f"{self._name} trains in {count} processes, but the run was started in {size}; "
                "launch the script with torchrun, so that every process calls start()"
            )


def second_fit(folder: Path, why: str) -> StepError:
    """The refusal of a fit that follows another in this process. `why` says where the run stands."""
    return StepError(
        f"this is a second fit in {folder}, and it would train nothing, since the run {why}. Give each fold, seed or "
        "trial a run with a `dir` of its own. To train on after a stop, add `from_checkpoint`"
    )


def _as_limit(setting: Any) -> float:
    """None and -1 stand for no limit."""
    with suppress(TypeError, ValueError):
        return float(setting) if float(setting) >= 0 else math.inf
    return math.inf
