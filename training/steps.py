"""`run.steps`: the loop in which the run does the counting."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial

from ..common.errors import StepError, warn
from ..common.process import Departure, is_interactive
from ..trackers.base import ResultTracker
from .loop import Loop, Phase


class Steps:
    """The steps of a loop, with a length, so that tqdm can show a total.

    A ``for`` statement gets a generator that nobody else holds. So `break` closes it, and the loop ends, at once,
    even if this object lives on in a variable or inside a progress bar.
    """

    def __init__(self, walk: Callable[[], Iterator[int]], length: int) -> None:
        self._walk = walk
        self._length = length
        self._begun: Iterator[int] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        begun, self._begun = self._begun, None
        return begun or self._walk()

    def __next__(self) -> int:
        self._begun = iter(self)
        return next(self._begun)


class CountedLoop:
    """Counts the steps of `loop`, and ends each of them when the script comes back for the next."""

    def __init__(self, tracker: ResultTracker, loop: Loop) -> None:
        self._tracker = tracker
        self._loop = loop
        self._departure: Departure | None = None
        self._latest_call: tuple[int, Mapping[str, object], Mapping[str, object]] | None = None
        """Its last step, with the items and the params that the script had given by then."""

    def steps(self, last: int) -> Steps:
        """The steps up to `last`. In a notebook, one that an exception ended is trained again, unless it was saved."""
        loop = self._loop
        loop.raise_postponed()
        departure, self._departure = self._departure, None
        has_failed = departure is not None and departure.was_by_error() and loop.stop is None
        if has_failed and all(checkpoint.step != loop.step for checkpoint in loop.checkpoints.all):
            loop.step -= 1
        self._refuse_another_fold(last)
        return Steps(partial(self._start_walking, last), max(0, last - loop.step))

    def finish(self) -> None:
        """Save a step that the script has left unfinished, now that it is over in good order all the same."""
        loop, departure = self._loop, self._departure
        if loop.ranks.size > 1:  # Only where an iterator has run out is it sure that all ranks have left the same step.
            if departure is not None and departure.is_between_steps:
                steps = loop.ranks.exchange("ending the run", lambda: loop.unended_step)
                if steps[0] is not None and len(set(steps)) == 1 and loop.registry.items:
                    loop.checkpoint(steps[0], force=True)
        elif loop.is_under_run_steps:  # The script has taken its steps with `next`.
            loop.end_step(loop.step, final=True)
        elif loop.unended_step is not None:
            # The next job would take half a step for a whole one, so it had better train that again.
            is_whole = departure is not None and departure.is_between_steps
            is_left_to_next_job = loop.checkpoints.is_resumable and not is_whole
            if loop.unsaved_best is not None or not is_left_to_next_job:
                loop.save_if_sound(loop.unended_step)

    def _refuse_another_fold(self, last: int) -> None:
        """Raise if the same steps are asked for again, for other items or params. They would be skipped."""
        loop = self._loop
        earlier, self._latest_call = self._latest_call, (last, {**loop.registry.items}, {**loop.experiment.logged})
        is_used_up = loop.step >= last > 0 or (loop.stop is not None and not loop.is_pausing)
        if earlier is None or earlier[0] != last or not is_used_up or is_interactive():
            return
        _, items, params = earlier
        changed = [name for name, item in items.items() if loop.registry.items[name] is not item]
        changed += [key for key, value in params.items() if repr(loop.experiment.logged[key]) != repr(value)]
        if changed:
            raise StepError(
                f"this run is through run.steps({last}) already, so it would train nothing with the new "
                f"{', '.join(changed)}. Give each fold, seed or trial a run of its own: call start() in the outer loop"
            )
        self._warn_of_no_steps(last)  # The model may have been reset in place.

    def _start_walking(self, last: int) -> Iterator[int]:
        self._tracker.start_run()  # Refuses a run that has ended.
        if self._tracker.loop_step is not None or self._loop.driver is not None:
            raise RuntimeError(f"the run is already counting, at step {self._loop.step}; loops cannot be nested")
        return self._walk(last)

    def _walk(self, last: int) -> Iterator[int]:
        loop = self._loop
        if not self._prepare_to_walk(last):
            if is_interactive() and loop.phase is Phase.ENDED:  # A script may well have a second loop that is skipped.
                self._warn_of_no_steps(last)
            if loop.was_left_running and loop.step == last and loop.late_scores.is_used and not loop.is_pausing:
                loop.begin(last + 1, last)  # The earlier job was still waiting for its scores, which have to count.
                loop.await_scores()
            loop.end()
            return
        try:
            loop.begin(loop.step + 1, last)
            for step in range(loop.step + 1, last + 1):
                loop.enter(step)
                yield step
                if loop.phase is Phase.ENDED:  # The run was ended from inside the body.
                    return
                if self._tracker.is_owned_here and loop.end_step(step, final=step == last):
                    break
            loop.await_scores()
            loop.end()
        except BaseException as error:
            departure = self._departure = Departure()
            has_run_body = loop.ranks.size == 1 and (loop.latest_logged_step == loop.step or loop.means.open_keys)
            is_step_over = departure.is_break or (departure.is_between_steps and has_run_body)
            if type(error) is GeneratorExit and is_step_over and loop.is_under_run_steps:
                self._end_unasked(counts_means=not departure.is_break)
            loop.end(is_cut_short=True)
            raise

    def _end_unasked(self, *, counts_means: bool) -> None:
        loop = self._loop
        try:
            if self._tracker.is_owned_here:
                with nullcontext() if counts_means else loop.means.set_aside():
                    loop.end_step(loop.step, final=True)
                loop.await_scores()
                loop.end()
        except BaseException as error:  # Python would only print what a generator raises while it is being closed.
            loop.postponed = error

    def _prepare_to_walk(self, last: int) -> bool:
        """Decide on the state that training starts from, and say whether there is anything to train."""
        loop = self._loop
        saves_baseline = False
        if loop.step == 0 and loop.has_baseline():
            loop.get_ready()
            saves_baseline = loop.plan(0, final=False)
        else:
            loop.stop_before_training()
        trains_on = loop.stop is None and loop.step < last
        loop.had_no_steps_left = last == loop.step
        if last < loop.step:
            loop.registry.skip_loop()
        else:
            loop.registry.reach_checkpoint(trains_on=trains_on)
        if saves_baseline or (trains_on and loop.needs_start_saved()):
            loop.save(0)
        loop.raise_postponed()
        return trains_on

    def _warn_of_no_steps(self, last: int) -> None:
        stop = self._loop.stop
        if stop is None:
            why = f"is at step {self._loop.step} already; ask for more to count on, or call start() for a new run"
        else:
            why = f"has stopped at step {stop.step} ({stop.reason}); call start() for a new run"
        warn(f"run.steps({last}) has no steps, since the run {why}")
