"""Runs a script against the real library, tells the oracle what it does, and compares the two.

A script is careless if it leaves a step unfinished, or logs a value that is in doubt. Only a slip that is named in
`Job.excuse` lets a call raise. `knowable` and `Job.histories_of_checkpoint` list what no library could know.
"""

import itertools
import math
import shutil
from dataclasses import replace

from careless.oracle import Course, Oracle, Score, WrongResultError, require
from careless.scripts import EVALUATED, IN_EVALUATION, IN_TRAINING, KEY, LOSS, PLACES, TRAINED, Loop, Step
from resultbus import restore, start
from resultbus.listeners import MissingMetricError, read_log, read_runs
from resultbus.policies import replay
from resultbus.trackers import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointStarted,
    ResultbusError,
    RolledBack,
    RunEnded,
)

CORRECT, SET_RIGHT, REFUSED = "correct", "careless, and set right", "careless, and refused"
SEVERAL_VALUES = "several values in one step"


class BugError(Exception):
    """One in the user's code."""

    def __init__(self, *, is_caught):
        self.is_caught = is_caught


class Killed(BaseException):
    """Ends a job whose folder has been copied. Whatever it does on its way out is thrown away."""


class Model:
    """Its weights are a number that no other update gives. A checkpoint also says at which moment it was taken."""

    def __init__(self, timeline=()):
        self.weights = self.moment = 0
        self.is_spoilt = False
        self._timeline = timeline

    def state_dict(self):
        return {"weights": self.weights, "moment": len(self._timeline) - 1, "is_spoilt": self.is_spoilt}

    def load_state_dict(self, state):
        self.weights, self.moment, self.is_spoilt = state["weights"], state["moment"], state["is_spoilt"]


class Player:
    """Plays `script` in the empty `folder`, and holds what outlives a job."""

    def __init__(self, script, folder):
        self.script = script
        self.dir, self.copy = folder / "run", folder / "copy"
        self.oracle = Oracle(script)
        self.loops = [(loop, list(loop.steps)) for loop in script.loops]
        """What is left to do."""
        self.trace, self.errors = [], []
        self.updates = itertools.count(1)
        self.replaced_weights = set()
        """Those that a restore in mid-step has replaced. A later checkpoint of their step has other weights."""
        self.steps_begun = 0
        self.timeline = []
        """For each moment, `steps_begun`, and the histories and the course of a job that resumes from there."""
        self.last_stop = None
        """One for a training loss. Its step is void after a kill, but it holds."""
        self.safe = None
        """The best when the latest step had ended, which no kill may take away."""
        self.was_careless = self.was_refused = self.has_diverged = self.has_late_scores = False

    def play(self):
        """Say what the script came to. Raises `WrongResultError`."""
        try:
            job = Job(self, is_resumed=False)
            while job.is_killed_while_running():
                shutil.rmtree(self.dir)
                self.copy.rename(self.dir)
                job = Job(self, is_resumed=True)
            job.check_the_end()
        finally:
            if self.errors:
                raise self.errors[0]
        return REFUSED if self.was_refused else SET_RIGHT if self.was_careless else CORRECT


def knowable(job, loop, plan, *, is_first):
    """`plan`, a step of a loop of one's own, without what the run cannot tell from something that a user may mean."""
    is_guessing = not job.has_called_end_step
    # No call has said yet that there is a loop, so its values look like test scores.
    if is_first and plan.event != "kill":
        plan = replace(plan, event=None)
    # The first value after a restore or a loop, if it has no step, may be a score of the weights as they were then.
    if is_first and (job.restored is not None or job.has_ended_a_step or job.is_resumed) and loop.axis == "omitted":
        plan = replace(plan, logs="once" if plan.logs == "batches" else plan.logs)
        if job.script.ends_by == "should_stop, checkpoint":  # So the question may come ahead of the step.
            plan = replace(plan, value=None)
    # Without `end_step`, values whose omitted steps count up to the step that ends are taken for one at each step.
    is_ended_by_guess = job.script.ends_by != "end_step" or (is_guessing and plan.call)
    if is_ended_by_guess and loop.axis == "omitted" and job.step > job.ended_step + 1:
        plan = replace(plan, logs="average")
    # Until a script calls `end_step`, its questions are about values that are complete.
    if is_guessing and plan.call == "ask bare" and (plan.logs != "once" or loop.axis != "step"):
        plan = replace(plan, call="ask")
    if is_guessing and plan.call and plan.call_at == IN_EVALUATION:
        plan = replace(plan, event=None, call="offer" if "ask" in plan.call and job.script.patience else plan.call)
        if plan.logs == "batches" and not job.script.reduce:
            plan = replace(plan, logs="twice")
    if is_guessing and job.step == job.ended_step:  # It looks like a question about a closing evaluation.
        plan = replace(plan, call=None)
    if is_guessing and plan.call and (plan.event == "restore" or (plan.call_at != EVALUATED and plan.event != "kill")):
        plan = replace(plan, event=None)
    # A late score is taken for that of the step's checkpoint, or of the model if nothing shows that it has trained on.
    if plan.logs == "late" and plan.call_at == IN_TRAINING:
        plan = replace(plan, call=None)
    if plan.logs == "late" and plan.event == "restore":
        plan = replace(plan, logs="once")
    if plan.logs == "late" and math.isnan(plan.value or 0):  # No later step is saved, whatever it scores.
        plan = replace(plan, logs="once")
    if job.late is not None:
        plan = replace(plan, event=None)
    return plan


class Job:
    """One process of the script. After a kill, the next goes on with the steps that are left."""

    def __init__(self, player, *, is_resumed):
        self.player, self.script, self.oracle = player, player.script, player.oracle
        self.model = Model(player.timeline)
        self.is_resumed = self.is_resuming = is_resumed
        self.run = self.events_until_kill = self.row_before = None
        self.step = self.ended_step = self.batches = 0
        self.is_killed = self.has_failed = self.has_stopped_in_mid_step = False
        self.is_in_own_loop = self.has_ended_a_step = self.has_called_end_step = self.is_scored = False
        self.excuse = None
        """Why the library may raise now."""
        self.restored = None
        """The step that has been restored since the last update."""
        self.logged, self.averaged = [], []
        self.scored_weights = self.saved_weights = None
        self.late = None
        """The score that the next step will log."""
        self.cut_short = None
        """The score of a step of `run.steps` that a caught exception has left."""
        self.unended = None
        """The scores of a step that a loop of one's own has left."""
        self.has_omitted_the_step = False
        self.has_guessed_the_stop = False
        """Whether the run has stopped at a restore, in a step that a loop of one's own had yet to name."""
        self.has_logged_nan = self.owes_rollback = False
        self.saved_steps = set()
        """As the events have it. To ask the run would wait for a background save."""
        self.sound_step = None
        """That of the checkpoint which has to stay, since a key is not finite."""

    def is_killed_while_running(self):
        self.row_before = read_runs(self.player.dir)[0] if self.is_resumed else None
        best_of_folder = self.weights_of_folder() if self.is_resumed else None
        try:
            with start(self.script.config(self.player.dir)) as self.run:
                self.run.register(model=self.model)
                self.run.bus.subscribe(self.hear)
                self.saved_steps = self.kept_steps()
                self.step = self.ended_step = self.run.resumed_step
                if self.is_resumed:
                    self.check_resumed(best_of_folder)
                self.note()
                try:
                    self.main()
                except ResultbusError as error:
                    if not self.script.catches_refusal:
                        raise
                    self.accept(error)
                self.before_ending_well()
        except (Killed, BugError):
            self.has_failed = True
        except ResultbusError as error:
            self.has_failed = True
            self.accept(error)
        return self.is_killed

    def accept(self, error):
        if not self.is_killed:
            require(self.excuse, "a call raises without cause", repr(error))
            self.player.was_refused = True

    def do(self, name, *arguments, **options):
        words = [*map(repr, arguments), *(f"{key}={value}" for key, value in options.items())]
        self.player.trace.append(f"run.{name}({', '.join(words)})")
        return getattr(self.run, name)(*arguments, **options)

    # The script

    def main(self):
        loops = self.player.loops
        if self.script.baseline is not None and loops and loops[0][1]:
            self.log_baseline(is_own=loops[0][0].is_own)
        while loops:
            loop, steps = loops[0]
            loops[0] = (Loop(is_own=loop.is_own, axis=loop.axis, stride=loop.stride), steps)  # For the next job.
            self.restore_before(loop)
            # After a loop of one's own that was left in mid-step, the next loop's first step would look like its rest.
            if (steps or not loop.is_own) and self.run.stop is None and self.unended is None:
                try:
                    self.own_loop(loop, steps) if loop.is_own else self.counted_loop(loop, steps)
                except BugError as error:
                    if not error.is_caught:
                        raise
                    self.after_caught_error()
            loops.pop(0)
        # Without `end_step`, a script may learn of the stop first, and evaluate the step afterwards.
        awaits_score = self.run.stop and self.is_in_own_loop and not (self.has_called_end_step or self.is_scored)
        if self.script.test_score is not None and self.unended is None and self.has_ended_a_step and not awaits_score:
            self.do("log_metrics", {KEY: self.script.test_score})
            # After `end_step`, a value without a step is a closing score, and never counts.
            if self.is_in_own_loop and self.run.stop is None and not self.has_called_end_step:
                self.player.was_careless = True
                self.unended = [Score(self.step + 1, self.script.test_score, self.model.weights, is_step_known=False)]

    def log_baseline(self, *, is_own):
        is_ended = is_own and self.script.ends_baseline
        self.do("log_metrics", {KEY: self.script.baseline}, step=0)
        if self.run.resumed_from is None:
            if is_ended or not is_own:
                self.oracle.count(Score(0, self.script.baseline, 0))
            else:
                self.player.was_careless = True
                if not self.script.saves_best:
                    self.oracle.count(Score(0, self.script.baseline, 0))
            self.note()
        if is_ended:
            self.end_own_step(0)

    def restore_before(self, loop):
        kept = self.kept_steps() if loop.restores else None
        if not kept or (loop.restores == "best" and self.run.best_checkpoint is None):
            return
        if self.unended is not None:
            self.count_unended()
        if loop.restores == "best" and self.cut_short is not None and self.oracle.may_be_best(self.cut_short):
            self.excuse = "the model has the only copy"
        self.restored = self.restore(min(kept) if loop.restores == "first" else loop.restores)
        self.unended = self.cut_short = self.late = None
        self.is_in_own_loop = False
        # A value without a step could as well be that of the next step of a loop of one's own.
        is_own_loop_next = any(each.is_own and steps for each, steps in self.player.loops)
        step = self.restored if loop.scores_restored == "restored" or is_own_loop_next else None
        if loop.scores_restored == "average" and step is None:
            self.do("average", {KEY: 0.5})
        elif loop.scores_restored:
            self.do("log_metrics", {KEY: 0.5}, step=step)

    def restore(self, which):
        self.note()
        self.sound_step, self.owes_rollback = None, False
        step = self.do("restore", which).step
        require(self.excuse != SEVERAL_VALUES, "not refused", self.excuse)
        if which == "best":
            self.check_best_weights(self.model.weights, "run.restore")
        return step

    def after_caught_error(self):
        if self.cut_short is not None and self.script.rescues:
            self.oracle.count(self.cut_short)
            self.cut_short = None
            self.note()
            self.do("checkpoint", self.step, force=True)

    def before_ending_well(self):
        """A run that ends well saves what the model has."""
        if self.unended:
            if not (self.has_called_end_step and self.has_omitted_the_step):
                self.count(self.unended)
        elif self.unended is not None and not self.script.saves_best:
            # Nothing has told the run of the updates since the last step's end, and it saves that step now.
            for score in {score for history in self.oracle.histories for score in history[-1:]}:
                self.oracle.may_count(score._replace(weights=self.model.weights))
        elif self.cut_short is not None:
            self.oracle.count(self.cut_short)

    # Loops

    def counted_loop(self, loop, steps):
        self.is_in_own_loop = has_begun = False
        self.late = None
        for step in self.do("steps", self.step + len(steps)):
            if has_begun:
                require(self.run.stop is None, "wrong stop", "the loop has gone on")
                self.after_end(self.step)
            self.step, has_begun = step, True
            plan = steps.pop(0) if steps else Step()
            goes_on = self.body(loop, plan)
            self.before_end(plan, is_broken_off=not goes_on)
            if not goes_on:
                break
        if self.excuse == SEVERAL_VALUES:
            self.do("should_stop")  # `break` cannot raise, so the next call does.
        if has_begun:
            self.after_end(self.step)

    def own_loop(self, loop, steps):
        first = loop.stride + steps[0].jump
        has_end_step = self.script.ends_by == "end_step"
        if loop.counts == "restored" and self.restored is not None:
            # Without `end_step`, training the last step again looks like a closing evaluation at that step.
            if has_end_step or self.restored + first != self.ended_step:
                self.step = self.restored
        elif (
            loop.counts == "again"
            and self.restored is None
            and first < self.step
            and has_end_step
            and not self.stopped()
        ):
            self.train()
            # A value for a checkpoint that has none would be taken for an evaluator's.
            if first not in self.kept_steps() or any(each.step == first for each in self.oracle.histories[0]):
                self.do("log_metrics", {KEY: 0.0 if self.script.mode == "min" else 10.0}, step=first)
            self.must_raise("going back", first)
        for number in itertools.count():
            self.step += loop.stride + steps[0].jump
            plan = knowable(self, loop, steps.pop(0), is_first=number == 0)
            stopped = self.stopped()
            if not self.body(loop, plan):
                return
            self.before_end(plan)
            self.oracle.histories += stopped
            stop = self.end_own_step(self.step)
            self.is_in_own_loop = True
            if stop and stopped:
                self.excuse = None
            self.after_end(self.step)
            if stop and loop.ignores_stop and has_end_step:
                self.train()
                self.must_raise("a stop that is ignored", self.step + 1)
            if stop or not steps:
                return

    def stopped(self):
        """The histories in which an earlier job has stopped. A loop of one's own learns that after its first step."""
        return [each for each in self.oracle.histories if self.is_resuming and self.oracle.reason_to_stop(each)]

    def end_own_step(self, step):
        if self.script.ends_by == "end_step":
            self.has_called_end_step = True
            return self.do("end_step", step)
        answers = {name: self.do(name, step) for name in self.script.ends_by.split(", ")}
        return answers["should_stop"]

    def must_raise(self, excuse, step):
        self.excuse = excuse
        self.end_own_step(step)
        raise WrongResultError("not refused", excuse)

    # A step

    def body(self, loop, plan):
        """Returns False for `break`."""
        self.player.steps_begun += 1
        self.logged, self.averaged = [], []
        self.saved_weights = self.cut_short = self.restored = None
        if self.late is not None:
            self.log_late_score()
        for place in PLACES:
            if place in (IN_TRAINING, TRAINED):
                self.train()
            if place == TRAINED and plan.loss is not None:
                self.log_loss(loop, plan.loss)
            if place in (IN_EVALUATION, EVALUATED) and plan.value is not None:
                self.evaluate(loop, plan, is_first_batch=place == IN_EVALUATION)
            if plan.call and plan.call_at == place:
                self.call_in_mid_step(loop, plan)
            if plan.event and plan.event_at == place and not self.happen(loop, plan):
                return False
        return True

    def train(self):
        self.model.weights = next(self.player.updates)
        self.player.trace.append(f"weights = {self.model.weights}")
        self.note()

    def log_loss(self, loop, loss):
        if self.script.recovers_from_nan and (math.isnan(loss) or self.model.is_spoilt):
            loss, self.model.is_spoilt, self.owes_rollback = math.nan, True, True
            self.oracle.note(has_nan=True)
            self.note()
        self.log(loop, LOSS, loss)

    def evaluate(self, loop, plan, *, is_first_batch):
        if self.model.is_spoilt:
            plan = replace(plan, value=math.nan, logs="once" if plan.logs == "late" else plan.logs)
        self.scored_weights = self.model.weights
        of_batch = plan.value + (-2 if is_first_batch else 2)
        if plan.logs == "average":
            self.averaged.append(of_batch)
            self.watch_for_nan(of_batch)
            self.do("average", {KEY: of_batch})
        elif plan.logs == "late" and loop.is_own and loop.axis == "step":
            self.late = Score(self.step, plan.value, self.model.weights)
        elif plan.logs in ("twice", "batches") or not is_first_batch:
            self.logged.append(of_batch if plan.logs == "batches" else plan.value)
            self.log(loop, KEY, self.logged[-1])
        self.note()

    def log(self, loop, key, value):
        self.batches = max(self.batches, 100 * self.step) + 1
        self.watch_for_nan(value)
        self.do("log_metrics", {key: value}, step={"step": self.step, "batch": self.batches}.get(loop.axis))

    def watch_for_nan(self, value):
        """From a run's first NaN until the next finite value, the newest checkpoint from before has to stay."""
        if not math.isnan(value):
            self.sound_step = None
        elif not (self.has_logged_nan or self.is_resumed or self.player.has_late_scores):
            earlier = [step for step in self.kept_steps() if step < self.step]
            self.sound_step = max(earlier, default=None) if self.step > self.ended_step else None
        self.has_logged_nan |= math.isnan(value)

    def log_late_score(self):
        score, self.late = self.late, None
        self.player.was_careless = self.player.has_late_scores = True
        self.sound_step = None
        self.do("log_metrics", {KEY: score.value}, step=score.step)
        if score.step not in self.kept_steps() and self.script.saves_best and self.oracle.may_be_best(score):
            self.excuse = "a score that comes too late"
            self.oracle.may_count(score)
        else:
            self.oracle.count(score)
        self.note()

    def call_in_mid_step(self, loop, plan):
        if loop.is_own and not self.has_called_end_step and plan.call != "ask bare":  # Then it ends the step.
            self.step_back()
            scores = self.scores(with_mean=True)
            if len(scores) > 1:
                self.excuse = SEVERAL_VALUES
            elif scores:
                self.oracle.may_count(scores[0])
            self.note()
        elif self.excuse and len(self.scores(with_mean=False)) == 1:  # A refusal saves the step with what it has.
            self.oracle.may_count(self.scores(with_mean=False)[0])
        if plan.call in ("force", "offer"):
            if self.do("checkpoint", self.step, force=plan.call == "force"):
                self.saved_weights = self.model.weights
        else:
            self.has_stopped_in_mid_step = self.do("should_stop", self.step if plan.call == "ask" else None)

    def happen(self, loop, plan):
        """Returns False for `break`."""
        if plan.event == "kill":
            if self.script.background:  # A folder that is being written to cannot be copied at one moment.
                self.run.flush()
            self.die()
            raise Killed
        if plan.event == "restore":
            if plan.event_at == EVALUATED and self.kept_steps():
                self.count_unended() if loop.is_own else self.count(self.scores(with_mean=True))
                self.logged, self.averaged = [], []
                self.player.replaced_weights.add(self.model.weights)
                self.restore("last")
                self.has_guessed_the_stop = loop.is_own and self.run.stop is not None
            return True
        self.player.was_careless = True
        self.player.trace.append(plan.event)
        scores = self.scores(with_mean=False)
        if loop.is_own and plan.event != "uncaught":  # The run cannot see that the loop is left.
            self.unended = [score._replace(is_step_known=False) for score in scores]
            is_named_by_save = self.saved_weights is not None and plan.call_at == plan.event_at
            self.has_omitted_the_step = loop.axis == "omitted" and not is_named_by_save
            if self.saved_weights is not None and plan.call_at == IN_EVALUATION and plan.logs in ("twice", "batches"):
                for value in self.logged[:1]:  # The save has named the step of the first batch alone.
                    self.oracle.may_count(Score(self.step, value, self.saved_weights))
            if plan.call and plan.call != "ask bare" and not self.has_called_end_step and plan.event_at == EVALUATED:
                self.ended_step = self.step
        elif plan.event != "break" and scores:
            if self.saved_weights == self.model.weights:
                self.oracle.may_count(scores[-1])
            if plan.event == "caught" and not self.averaged:  # The mean of a part of a step never counts.
                self.cut_short = scores[-1]
        if plan.event == "break":
            return False
        raise BugError(is_caught=plan.event == "caught")

    def scores(self, *, with_mean):
        """Those that the step under way has so far. More than one are too many."""
        values = self.logged
        if self.averaged and (with_mean or math.isnan(self.averaged[0])):  # No batch could change a NaN.
            values = [sum(self.averaged) / len(self.averaged)]
        elif values and self.script.reduce == "mean":
            values = [sum(values) / len(values)]
        elif self.script.reduce == "last" or len(set(map(str, values))) == 1:
            values = values[-1:]
        return [Score(self.step, value, self.scored_weights) for value in values]

    def count(self, scores):
        if len(scores) == 1:
            self.oracle.count(scores[0])
        elif scores:
            self.excuse = SEVERAL_VALUES
            self.oracle.drop_from(self.step)
            if self.script.saves_best:
                self.oracle.drop_lost_bests(self.kept_steps())

    def count_unended(self):
        self.count([score._replace(is_step_known=False) for score in self.scores(with_mean=True)])

    def step_back(self):
        if self.step <= self.ended_step:
            self.oracle.step_back(self.step)
            if self.script.saves_best:
                self.oracle.drop_lost_bests(self.kept_steps())
            self.ended_step = self.step - 1
            self.player.safe = self.sound_step = None

    def before_end(self, plan, *, is_broken_off=False):
        self.oracle.may_drop_unended(self.step, but=self.scored_weights if plan.event == "restore" else None)
        self.step_back()
        scores = self.scores(with_mean=not is_broken_off)
        self.count(scores)
        self.is_scored = bool(scores)
        self.logged, self.averaged = [], []
        self.note()
        if not self.script.background:
            self.events_until_kill = plan.kill_in_end

    def after_end(self, step):
        self.events_until_kill = None
        if self.is_killed:
            raise Killed
        require(self.excuse != SEVERAL_VALUES, "not refused", self.excuse)
        stop = self.run.stop
        self.oracle.check_best(self.run.best)
        if stop is None or stop != self.player.last_stop:
            self.oracle.check_stop(stop, step)
        require(stop or not self.owes_rollback, "no rollback after a NaN", step)
        if not (self.oracle.course.has_nan or stop):
            self.oracle.note(has_target=True)
        may_be_earlier = self.is_resuming or self.has_guessed_the_stop
        require(stop is None or stop.step == step or may_be_earlier, "wrong stop", f"{stop} at step {step}")
        if self.sound_step is not None:
            require(self.sound_step in self.kept_steps(), "the last sound checkpoint is lost", self.sound_step)
        self.excuse = None
        self.is_resuming = self.has_stopped_in_mid_step = False
        self.ended_step, self.has_ended_a_step = step, True
        self.player.safe = self.oracle.best(self.oracle.histories[0])

    def check_rollback(self, event):
        self.player.trace.append(f"back to {event.target}")
        require(event.step == self.step or self.unended is not None, "a rollback at another step", event)
        require(not self.model.is_spoilt, "a rollback loads spoilt weights", event)
        self.oracle.roll_back(event.step, event.attempt, event.target, self.model.weights, self.saved_steps)
        self.logged, self.averaged = [], []
        self.owes_rollback, self.sound_step = False, None
        self.saved_steps = {step for step in self.saved_steps if step < event.void_from}
        self.note()

    # Kills

    def note(self):
        """Add a moment to the timeline."""
        oracle = Oracle(self.script)
        oracle.histories = self.oracle.histories
        for score in self.scores(with_mean=False)[-1:]:
            oracle.may_count(score)
        self.player.timeline.append((self.player.steps_begun, oracle.histories, self.oracle.course))

    def hear(self, event):
        if type(event) in (CheckpointStarted, CheckpointSaved):
            self.saved_steps.add(event.step)
        elif type(event) is CheckpointDeleted:
            self.saved_steps.discard(event.step)
        elif type(event) is RolledBack and not self.is_killed:
            try:
                self.check_rollback(event)
            except WrongResultError as error:  # The bus would only report it.
                self.player.errors.append(error)
        if self.events_until_kill == 0:
            self.die()
        elif self.events_until_kill is not None:
            self.events_until_kill -= 1

    def die(self):
        player = self.player
        player.trace.append("kill")
        shutil.copytree(player.dir, player.copy)
        self.events_until_kill, self.is_killed = None, True
        player.has_diverged |= any(self.oracle.reason_to_stop(each) == "divergence" for each in self.oracle.histories)
        player.has_diverged |= self.script.divergence and any(map(math.isnan, self.logged))
        if self.oracle.course.has_nan and self.run.stop is not None:
            player.last_stop = self.run.stop

    def histories_of_checkpoint(self):
        """Those that this job may have resumed with.

        A checkpoint that was forced in mid-step gets the last value that its step has logged before the kill. The run
        cannot know whether other weights have earned that, or whether more batches would have followed.
        """
        if self.run.resumed_from is None:
            yield ()
            return
        since = self.player.timeline[self.model.moment :]
        for steps_begun, histories, _ in since:
            for history in histories if steps_begun <= since[0][0] + self.player.has_late_scores else ():
                yield tuple(
                    each._replace(weights=self.model.weights) if self.is_taken_for_its_score(each) else each
                    for each in history
                    if each.step <= self.step or not each.is_step_known
                )

    def course_of_checkpoint(self):
        """A loss that its step has logged after the save counts too."""
        if self.run.resumed_from is None:
            return Course()
        since = self.player.timeline[self.model.moment :]
        steps_begun, _, course = since[0]
        return course._replace(has_nan=any(later.has_nan for begun, _, later in since if begun == steps_begun))

    def is_taken_for_its_score(self, score):
        return score.step == self.step and score.is_step_known and score.weights not in self.player.replaced_weights

    # Checks

    def kept_steps(self):
        return {checkpoint.step for checkpoint in self.run.checkpoints}

    def weights_of_folder(self):
        model = Model()
        try:
            restore(self.player.dir, model=model)
        except ResultbusError:
            return None
        return model.weights

    def check_resumed(self, best_of_folder):
        oracle, safe = self.oracle, self.player.safe
        oracle.histories = list(dict.fromkeys(self.histories_of_checkpoint()))
        oracle.course = self.course_of_checkpoint()
        if self.player.has_diverged:  # The value is void, but the stop holds if it was announced.
            oracle.may_count(Score(self.step + 0.5, math.nan, -1))
        oracle.check_best(self.run.best)
        if safe is not None and self.script.saves_best:
            oracle.narrow(lambda history: oracle.is_as_good(oracle.best(history), safe), "a kill loses the best", safe)
        self.check_best_weights(best_of_folder, "restore(folder) after a kill")

    def check_best_weights(self, weights, call):
        kept = self.kept_steps()

        def is_saved(score, history):
            if score.is_step_known and score.weights not in self.player.replaced_weights:
                return score.step in kept
            return score.weights == weights or score == self.oracle.best(history)

        def agrees(history):
            if not self.script.saves_best:
                history = [each for each in history if is_saved(each, history)]
            best = self.oracle.best(history)
            return weights == (best and best.weights)

        self.oracle.narrow(agrees, "the best weights are not restored", f"{call} gives {weights}, of steps {kept}")

    def has_keys_to_replay(self):
        try:
            if self.script.recovers_from_nan:
                replay(self.run.dir, monitor={"metric": LOSS, "mode": "min"})
        except MissingMetricError:
            return False
        return True

    def check_the_end(self):
        run = self.run
        self.oracle.check_best(run.best)
        self.check_best_weights(self.weights_of_folder(), "restore(folder)")
        if run.best_checkpoint is not None:
            try:
                run.restore("best")
            except ResultbusError as error:
                require(self.has_failed and "only copy" in str(error), "a call raises without cause", repr(error))
            else:
                self.check_best_weights(self.model.weights, "run.restore")

        best, stop = run.best and tuple(run.best), run.stop and (run.stop.step, run.stop.reason)
        [row] = read_runs(run.dir)
        *_, ended = (event for event in read_log(run.dir) if type(event) is RunEnded)
        if ended.kept_status is not None:  # The job has trained nothing.
            require(not self.has_ended_a_step or run.stop, "a job that has trained is taken for a visit", row)
            may_change = dict.fromkeys(["age", "last", "at_best"])  # It may add values.
            require(row | may_change == self.row_before | may_change, "a visit changes the run", row)
            return
        listed = None if row["best_step"] is None else (row["best_step"], row["best_value"])
        require(listed == best, "ls disagrees", f"{row} has not {best}")
        require(self.has_failed or row["reason"] == (stop and stop[1]), "ls disagrees", f"{row} has not {stop}")
        if best is not None and self.has_keys_to_replay():
            replayed = replay(run.dir, **run.config)
            require(replayed.best == best, "replay disagrees on the best", f"{replayed.best} is not {best}")
            steps = tuple(each.step for each in replayed.rollbacks)
            # A job that trains nothing, or only a step that is void, leaves the last one's record as it is.
            has_trained = self.has_ended_a_step and not (stop and self.is_resumed and stop[0] <= run.resumed_step)
            is_same = steps == self.oracle.course.rollback_steps
            require(is_same or not has_trained, "replay disagrees on the rollbacks", steps)
            departure = replayed.next_rollback
            require(not departure or self.player.has_late_scores, "replay has another rollback", departure)
            # A stop is final, even if its value is taken back. And a run can act on a late score only a step later.
            again = replayed.stop and (replayed.stop.step, replayed.stop.reason)
            has_failed_to_ask = (
                self.has_failed and self.script.ends_by != "end_step" and again and again[0] == self.step
            )
            if not (self.has_stopped_in_mid_step or self.player.has_late_scores or has_failed_to_ask):
                require(again == stop, "replay disagrees on the stop", f"{again} is not {stop}")
