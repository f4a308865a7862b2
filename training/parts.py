"""Putting a run together for one job, and taking it apart again."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import located
from ..policies.abilities import CatchesSignals, ComparesWithSiblings, KeepsTime
from ..policies.policy_set import PolicySet
from ..trackers.base import ResultTracker
from ..trackers.events import OWN_PREFIX, RunStarted
from ..trackers.factory import make_trackers
from ..trackers.journal.tracker import JournalTracker
from .checkpoints.lineage import Lineage
from .checkpoints.manager import CheckpointManager
from .checkpoints.registry import Registry
from .checkpoints.store import CheckpointStore
from .config.models import RunConfig
from .config.record import StoredConfig, as_params
from .folder import RunFolder, require_visible, require_whole_journal
from .frameworks.ray import RayReporter, RayTask
from .host import describe_job
from .loop import Loop
from .mirroring import ActiveJobMirror, JobMirror
from .ranks import Ranks, find_ranks
from .resume import Origin, find_origin, resume
from .siblings import Lookout
from .timekeeping import Timekeeper

if TYPE_CHECKING:
    from .run import Run


class Parts:
    """What serves `run` during one job. Call `claim`, `assemble` and `begin` in that order, on all ranks.

    `held` lets go of all that has been taken so far, the latest first: after a failed start, and at the run's end.
    """

    def __init__(self, run: "Run[Any]", config: RunConfig, policies: PolicySet) -> None:
        self._run, self._config, self._policies = run, config, policies
        self._stored_config = StoredConfig(run.config)
        self._ray_task = RayTask.find()
        self.held = ExitStack()
        self.trackers: tuple[ResultTracker, ...] = ()
        """The config's trackers, which only rank 0 has."""
        self.mirror = JobMirror()
        self.lineage: Lineage | None = None
        """What earlier jobs left, if this one goes on from them."""
        self.ray_reporter: RayReporter | None = None

    def claim(self) -> Origin:
        """Catch signals, meet the other ranks and take the run's folder. Returns where the job starts from."""
        with located("stop"):  # First, since what follows can take seconds.
            for stopper in self._policies.stoppers_that(CatchesSignals):
                if self._ray_task is not None:  # Ray has the main thread, and restarts a worker that it loses.
                    stopper.signals = ()
                stopper.listen()
                self.held.callback(stopper.detach)
        self.ranks = find_ranks() if self._config.distributed else Ranks()
        self.held.callback(self.ranks.leave)
        origin = self.ranks.from_main("starting the run", self._claim_folder)
        self.ranks.exchange("looking for the run folder", lambda: require_visible(origin.dir))
        return origin

    def assemble(self, origin: Origin, journal: JournalTracker) -> None:
        """Build the `registry`, the `timekeeper`, the `checkpoints` and the `loop`."""
        run, policies, ranks = self._run, self._policies, self.ranks
        self.registry = Registry(origin.loader, ranks, is_own=origin.is_own)
        self.timekeeper = Timekeeper(run, policies.stoppers_that(KeepsTime), origin.time_spent)
        store = CheckpointStore(origin.dir, origin.run_id, journal.position, ranks)
        self.checkpoints = CheckpointManager(
            run, origin.dir, store, self.registry, policies.checkpoints, policies.monitor_view, self.timekeeper
        )
        self.held.callback(self.checkpoints.close)
        served_by = self.registry, self.checkpoints, self.timekeeper, self.mirror
        self.loop = Loop(run, origin.dir, policies, ranks, *served_by, self.resumed_step)
        if self._ray_task is not None:
            reported = self.loop, policies, self.checkpoints, ranks
            self.ray_reporter = RayReporter(self._ray_task, run, *reported, reports=self._config.report_to_ray)
            self.held.callback(self.ray_reporter.close)

    @property
    def resumed_step(self) -> int:
        checkpoint = self.registry.started_from
        return checkpoint.step if checkpoint and self.registry.is_own else 0

    def begin(self, started: RunStarted) -> None:
        """Open the run, bring the parts to where the earlier jobs left off, and log what this job is."""
        self.ranks.exchange("going on with the run", lambda: self._begin(started))
        self.checkpoints.share()

    def release(self) -> None:
        with self.held:  # The mirror comes first, while the folder is still this job's.
            self.mirror.finish()

    def _claim_folder(self) -> Origin:
        config = self._config
        with located("dir"):
            path = Path(config.dir) if self._ray_task is None else self._ray_task.lasting(Path(config.dir))
            folder = RunFolder(path, resume=config.resume)
        with located("trackers"):
            self.trackers = tuple(make_trackers(config.trackers))
            require_whole_journal(self.trackers, folder.path)
        self.held.callback(folder.release)
        with folder.claiming(self._stored_config, self._run):
            if config.mirror is not None:
                self.mirror = ActiveJobMirror(config.mirror, folder.path, resume=config.resume)
                self.held.callback(self.mirror.abandon)
            origin, self.lineage = find_origin(folder, config, self.mirror.run_id)
        return origin

    def _begin(self, started: RunStarted) -> None:
        run, policies = self._run, self._policies
        run.start_run()
        if self.lineage is not None:
            self.checkpoints.take_over(self.lineage.checkpoints, self.lineage.state)
            resume(run, self.loop, policies, self.lineage)
        self._stored_config.replace_once_training(run.bus)
        if self.ranks.is_main and policies.monitor is not None:
            for stopper in policies.stoppers_that(ComparesWithSiblings):
                self.held.callback(Lookout(run, started, policies.monitor, stopper).close)
        self.timekeeper.follow_loops()
        run.log_params(run.params)
        run.log_params(as_params(run.config, policies.monitor), prefix=OWN_PREFIX)
        if self.ranks.is_main:
            describe_job(run)
        self.mirror.follow(run, self.timekeeper)
