"""Starting a run: from the layers of its config to an open `Run`. Here alone the features are wired to the core."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from ..common.durations import to_seconds
from ..common.errors import ConfigError, located
from ..common.manifest import CHECKPOINT_FOLDER, Manifest
from ..common.plain import to_plain
from ..policies.alerts import refuse_stall
from ..policies.base import CatchesSignals, ComparesWithSiblings, KeepsTime, Stop
from ..policies.build import build_policies
from ..policies.decide import PolicySet
from ..trackers.backends.memory import MemoryTracker
from ..trackers.base import ResultTracker
from ..trackers.events import OWN_PREFIX, SUPERSEDED, ExperimentDescribed, RunStarted, frozen
from ..trackers.factory import make_trackers, try_trackers
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.tracker import JournalTracker
from ..trackers.mirror import is_bucket_url, require_client
from ..trackers.mirror.job import JobMirror
from .alerts import follow_alerts
from .checkpoints.forking import require_forkable
from .checkpoints.lineage import Lineage
from .checkpoints.loader import Loader
from .checkpoints.manager import CheckpointManager
from .checkpoints.registry import Registry
from .checkpoints.store import CheckpointStore
from .config.layers import Layer, Layers, Overrides
from .config.models import RunConfig, params_of
from .config.record import StoredConfig, as_params, as_record
from .experiment import Experiment, describe
from .folder import check_template, claiming, own_journal, require_visible, require_whole_journal, usable_path
from .frameworks.driver import LoopDriver
from .frameworks.finding import find_callback, find_logger
from .frameworks.ray import RayReporter, RayTask
from .host import SystemSampler, describe_job
from .loop import Loop
from .ranks import Ranks, find_ranks
from .resume import SOURCE_TAG, Origin, find_origin, require_same_mirrored_run, resume
from .run import Run
from .siblings import Lookout
from .timekeeping import Timekeeper

T = TypeVar("T")


@overload
def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: None = None
) -> Run[dict[Any, Any]]: ...


@overload
def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: type[T]
) -> Run[T]: ...


def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: type | None = None
) -> Run[Any]:
    """Start a run from a YAML, TOML or JSON file, a dict or a :class:`RunConfig`, or from several, merged in order.

    ``RESULTBUS_`` variables come over those, and `overrides` over all: ``{"stop.0.patience": 3}``, or words such as
    ``stop.0.patience=3``. `params` is a pydantic model or a dataclass that validates the section of that name, and is
    the type of `run.params`. A bad config raises one `ConfigError` that names its place, and leaves no run folder.
    """
    if isinstance(params, Mapping):
        advice = 'give values as an override: start(config, {"params": {...}})'
        raise ConfigError(f"`params=` takes a pydantic model or a dataclass that checks the params; {advice}")
    layers = Layers(config, os.environ, overrides)
    with layers.blaming():
        resolved = layers.resolve(params_are_checked=params is not None)
        run: Run[Any] = Run()
        try:
            _build(run, resolved, params)
        except BaseException:
            run.held.close()
            raise
        return run


@dataclass
class _Holdings:
    """What rank 0 alone takes for a job. The other ranks have none of it."""

    folder: RunFolder | None = None
    trackers: tuple[ResultTracker, ...] = ()
    mirror: JobMirror | None = None
    lineage: Lineage | None = None
    """What earlier jobs left, if this one goes on from them."""


@dataclass(frozen=True)
class _Frameworks:
    run: Run[Any]
    loop: Loop

    def callback(self, framework: str) -> Any:
        name, make_callback = find_callback(framework)
        return make_callback(LoopDriver(name, self.run, self.loop))

    def logger(self, framework: str) -> Any:
        return find_logger(framework)(self.run)


def _build(run: Run[Any], config: RunConfig, params: type | None) -> None:
    """Give `run` its folder, its checkpoints and its loop, and open it. All ranks call this."""
    # Everything that can be wrong with the config shows before anything is written.
    policies = build_policies(config, run)
    refuse_stall(policies.stoppers)
    run.params = params_of(config, params)
    run.config = as_record(config, run.params, policies)
    stored_config = StoredConfig(run.config)
    record = describe(config, run.params, policies.monitor)
    ray_task = RayTask.find()

    # Signals come first, since meeting the other ranks and taking the folder can take seconds.
    _catch_signals(run, policies, is_under_ray=ray_task is not None)
    ranks = find_ranks() if config.distributed else Ranks()
    run.held.callback(ranks.leave)
    own = _Holdings()
    take_folder = partial(_take_folder, own, run, config, stored_config, record, ray_task)
    origin = ranks.from_main("starting the run", take_folder)
    ranks.exchange("looking for the run folder", lambda: require_visible(origin.dir))

    # The core.
    folder = own.folder or RunFolder(origin.dir)
    journal = own_journal(own.trackers, folder.path) or JournalTracker()
    timers = replace(policies, stoppers=[*policies.stoppers, *policies.alerts]).stoppers_that(KeepsTime)
    timekeeper = Timekeeper(run, timers, origin.time_spent)
    store = CheckpointStore(folder.path, origin.run_id, journal.position, ranks)
    registry = Registry(
        origin.loader, ranks, partial(_trusts, config, folder), is_own=origin.is_own, cleaned_step=origin.cleaned_step
    )
    checkpoints = CheckpointManager(run, store, registry, policies, timekeeper, resumes=config.resume)
    run.held.callback(checkpoints.close)
    run.held.callback(registry.settings.leave)
    stoppers = [] if own.mirror is None else [partial(_stop_if_superseded, own.mirror)]
    record = replace(record, step=registry.resumed_step)
    find_rates = registry.settings.present_rates
    experiment = Experiment(run, record, origin.precedent, config.may_change, find_rates, is_main=ranks.is_main)
    experiment.source_params = registry.source_params
    loop = Loop(run, folder, policies, checkpoints, timekeeper, experiment, stoppers)
    # The journal comes first: remote backends read it, and it must not depend on another backend's fate.
    backends = [journal, *own.trackers] if ranks.is_main else []
    started = _describe_start(config, origin)
    run.trackers = own.trackers
    run.assemble(started, folder, backends, loop, _Frameworks(run, loop))
    if ray_task is not None:
        run.held.callback(RayReporter(ray_task, run, loop, reports=config.report_to_ray).close)

    def store_config() -> None:
        if ranks.is_main:
            stored_config.put_in(folder.path, replaces=True)
        run.log_params(as_params(run.config, policies.monitor), prefix=OWN_PREFIX)

    def begin() -> None:
        """Open the run, go on from where the earlier jobs left off, and log what this job is."""
        run.start_run()
        if own.lineage is not None:
            resume(run, loop, own.lineage)
        experiment.announce()
        if run.visit is None:
            store_config()
        else:
            run.visit.once_training(store_config)
        if ranks.is_main and policies.monitor is not None:
            for stopper in policies.stoppers_that(ComparesWithSiblings):
                run.held.callback(Lookout(run, folder.path, stopper).close)
        timekeeper.follow_loops()
        if ranks.is_main:
            describe_job(run)
        if ranks.is_main and policies.alerts:
            follow_alerts(run, loop, started, own.lineage)
        if own.mirror is not None:
            own.mirror.follow(run, timekeeper.expect_upload, trust=True)

    ranks.exchange("going on with the run", begin)
    if own.folder is not None:
        own.folder.tracker = run
    checkpoints.share()
    loop.share_resume()
    if own.lineage is not None and own.lineage.state.jobs:
        run.note_earlier_jobs(own.lineage.state.started)
    if config.system_metrics is not None and ranks.is_main:
        sampler = SystemSampler(run, folder.path, to_seconds(config.system_metrics), lambda: loop.latest_logged_step)
        run.held.callback(sampler.stop)


def _catch_signals(run: Run[Any], policies: PolicySet, *, is_under_ray: bool) -> None:
    with located("stop"):
        for stopper in policies.stoppers_that(CatchesSignals):
            if is_under_ray:  # Ray has the main thread, and restarts a worker that it loses.
                stopper.signals = ()
            stopper.listen()
            run.held.callback(stopper.detach)


def _take_folder(
    own: _Holdings,
    run: Run[Any],
    config: RunConfig,
    stored_config: StoredConfig,
    record: ExperimentDescribed,
    ray_task: RayTask | None,
) -> Origin:
    """On rank 0, fill `own`, and say where the job starts from."""
    with located("dir"):
        template = Path(config.dir) if ray_task is None else ray_task.lasting(Path(config.dir))
        path = usable_path(template, resume=config.resume)
    with located("trackers"):
        own.trackers = tuple(make_trackers(config.trackers))
        require_whole_journal(own.trackers, path)
    with claiming(path, run, run.held, stored_config, resume=config.resume) as folder:
        own.folder = folder
        known_id = None
        if config.mirror is not None:
            url, lease = config.mirror.url_for(folder.path), cast("float", config.mirror.lease)
            if config.resume and not folder.journal.exists():
                with located("mirror"):
                    require_same_mirrored_run(url, config, record, folder)
            own.mirror = JobMirror(url, lease, folder.path, resume=config.resume)
            run.held.callback(own.mirror.abandon)
            folder.copies = [own.mirror]
            known_id = own.mirror.run_id
        origin, own.lineage = find_origin(folder, config, record, known_id)
    return origin


def _trusts(config: RunConfig, folder: RunFolder, checkpoint: Path) -> bool:
    """By its place. The run's id in a manifest proves nothing, since anybody can write it there."""
    is_inside = checkpoint.parent.resolve() == (folder.path / CHECKPOINT_FOLDER).resolve()
    return bool(config.trust) or (is_inside and not Manifest.read(checkpoint).is_fork)


def _describe_start(config: RunConfig, origin: Origin) -> RunStarted:
    source = {SOURCE_TAG: config.from_checkpoint} if config.from_checkpoint else {}
    return RunStarted(origin.run_id, to_plain(config.name), frozen(to_plain(source | config.tags)), origin.dir)


def _stop_if_superseded(mirror: JobMirror, step: int | None) -> Stop | None:
    """The stop is not resumable, so that no script requeues a job whose run has gone on elsewhere."""
    why = mirror.why_superseded()
    return None if why is None else Stop(step or 0, SUPERSEDED, why)


@dataclass(frozen=True)
class Preflight:
    """A valid config's record and policies, and what would keep it from starting here and now."""

    record: dict[str, Any]
    policies: PolicySet
    obstacles: list[ConfigError]


def preflight(config: RunConfig, params: type | None) -> Preflight:
    """Check `config` as :func:`start` would, while starting nothing and writing nothing. Raises `ConfigError`.

    A taken folder or a missing checkpoint is an obstacle, and no error.
    """
    policies = build_policies(config, MemoryTracker())
    refuse_stall(policies.stoppers)
    record = as_record(config, params_of(config, params), policies)
    with located("dir"):
        check_template(Path(config.dir), resume=config.resume)
    with located("trackers"):
        require_whole_journal(try_trackers(config.trackers), Path(config.dir))
    is_from_bucket = is_bucket_url(config.from_checkpoint)
    if config.mirror or is_from_bucket:
        require_client()  # The store itself is not asked: the machine that checks may have no access to it.
    try:
        with located("dir"):
            path = usable_path(Path(config.dir), resume=config.resume)
        if config.from_checkpoint and not is_from_bucket and not (path / JOURNAL_NAME).exists():
            source = Loader.of_other_run(config.from_checkpoint, config.resume_items, path, trust=bool(config.trust))
            if config.keep_step:
                require_forkable(source)
    except ConfigError as obstacle:
        return Preflight(record, policies, [obstacle])
    return Preflight(record, policies, [])
