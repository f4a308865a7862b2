"""Real ranks on loopback. Starting them takes seconds, so one script tries several things."""

import signal
from pathlib import Path

import pytest

from support import readers
from support.ranks import launch

pytestmark = pytest.mark.heavy

DECISIONS = """
    def train(name, values, during=lambda run, step: None, **config):
        config = {"dir": f"runs/{name}_<autoindex>", "monitor": LOSS, "trackers": "csv"} | config
        model, trained = Model(), []
        with start(config) as run:
            run.register(model=model)
            for step in run.steps(len(values)):
                trained.append(step)
                model.weights = step
                during(run, step)
                if values[step - 1] is not None:
                    (run.log_rank_means if name == "mean" else run.log_metrics)({"loss": values[step - 1]})
        if RANK == 1:  # One rank alone may restore.
            assert run.restore("best").step == model.weights == run.best_checkpoint.step
        stop = run.stop and [run.stop.step, run.stop.reason, run.stop.resumable]
        steps = [checkpoint.step for checkpoint in run.checkpoints]
        say(**{name: [run.dir.name, trained[-1], stop, run.best, steps]}, **{f"{name} saves": model.saves})
        say(is_main=run.is_main)

    PATIENCE = {"type": "early_stopping", "patience": 2}
    train("one_verdict", [[1, 2, 3, 4], [1, 2, 0.5, 0]][RANK], stop=PATIENCE)
    dist.init_process_group("gloo")
    train("mean", [[1, 2, 3, 4], [9, 2, 0.5, 0]][RANK], stop=PATIENCE)
    signalled = lambda run, step: (RANK, step) == (1, 2) and signal.raise_signal(signal.SIGUSR1)
    train("signal", [1, 2, 3], signalled, stop="preemption")
    train("request", [1, 2, 3], lambda run, step: (RANK, step) == (1, 2) and run.request_stop("enough"))

    rounds = []
    def count(run, step):
        if step == 1:
            gather = run._ranks._gather_equal
            run._ranks._gather_equal = lambda topic, *more: rounds.append(topic) or gather(topic, *more)
    for name, stop in {"plain": [], "sparse": {"type": "max_steps", "steps": 99, "check_every": 5}}.items():
        losses = [None, None, 1] + [None] * 9
        train(name, losses, count, stop=stop, checkpoints={"save": {"type": "explicit", "steps": 3}})
        say(**{f"{name} rounds": [int(topic.split()[-1]) for topic in rounds if topic.startswith("deciding")]})
        assert not [topic for topic in rounds if topic.startswith("asking")]
        rounds.clear()

    with start({"dir": "own", "monitor": LOSS, "stop": PATIENCE, "trackers": []}) as run:
        run.register(model=Model())
        for step in range(1, 9):
            if run.is_main:
                run.log_metrics({"loss": step}, step)
            run.checkpoint(step)
            if run.should_stop(step):
                break
    say(own=[step, run.best_checkpoint.step])

    with start({"dir": "late", "monitor": LOSS, "trackers": []}) as run:
        run.register(model=Model())
        for step in (1, 2):
            run.checkpoint(step, force=True)
            run.log_metrics({"loss": -step}, step)
        try:
            run.restore("best")
        except Exception as error:
            before = str(error)[:18]
        run.should_stop(2)
        say(late=[before, run.restore("best").step])

    # Each rank scores its own shard, and by rank 0's alone the run would stop at step 3.
    with start({"dir": "shards", "monitor": LOSS, "stop": PATIENCE, "trackers": "csv"}) as run:
        run.register(model=Model())
        for step in range(1, 6):
            run.log_metrics({"loss": [step, 40 - 3 * step][RANK], "lr": RANK})
            if run.end_step(step):
                break
    say(shards=[run.stop, run.best, run.best_checkpoint.step])

    for job in range(2):  # The second finds the run stopped.
        with start({"dir": "stopped", "resume": True, "monitor": LOSS, "stop": PATIENCE, "trackers": []}) as run:
            run.register(model=Model())
            for step in range(run.resumed_step + 1, 9):
                run.log_metrics({"loss": step if job == 0 else 0})
                if run.end_step(step):
                    break
            run.log_metrics({"loss": -1})
    say(stopped=[run.stop.step, run.best_checkpoint.step, [checkpoint.step for checkpoint in run.checkpoints]])

    for name, last in {"left": 3, "scored_again": 2}.items():
        with start({"dir": name, "monitor": LOSS, "trackers": []}) as run:
            run.register(model=Model())
            run.follow("no_scores.csv")
            for step in (1, 2):
                run.log_metrics({"loss": -step}, step)
                run.end_step(step)
            run.log_metrics({"loss": -9}, last)
        say(**{name: [run.best, run.checkpoints[-1].step]})

    with start({"dir": "zipped", "trackers": []}) as run:
        run.register(model=Model())
        for _ in zip("ab", run.steps(9)):
            pass
    say(zipped=[checkpoint.step for checkpoint in run.checkpoints])

    try:
        with start({"dir": "per_batch", "monitor": LOSS, "trackers": []}) as run:
            run.register(model=Model())
            for step in run.steps(3):
                for loss in range(step):
                    run.log_metrics({"loss": 5 - loss})
    except Exception as error:
        say(per_batch=[type(error).__name__, [checkpoint.step for checkpoint in run.checkpoints]])

    def broken(step):
        return step == 2 and 1 / 0
    try:
        with start({"dir": "broken", "monitor": LOSS, "stop": broken, "trackers": []}) as run:
            run.register(model=Model())
            for step in run.steps(3):
                run.log_metrics({"loss": -step})
    except Exception as error:
        say(broken=[type(error).__name__, [checkpoint.step for checkpoint in run.checkpoints]])

    if RANK == 0:
        start({"dir": "alone", "distributed": False, "trackers": []}).end_run()
"""


@pytest.fixture(scope="module")
def decisions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, *launch(DECISIONS)


@pytest.mark.parametrize(
    ("name", "last_step", "stop", "best", "kept"),
    [
        ("one_verdict", 3, [3, "early_stopping", False], [1, 1], [1, 3]),
        ("mean", 4, None, [3, 1.75], [3, 4]),
        ("signal", 2, [2, "preemption", True], [1, 1], [1, 2]),
        ("request", 2, [2, "enough", False], [1, 1], [1, 2]),
    ],
)
def test_every_rank_gets_one_verdict_at_one_step(decisions, name, last_step, stop, best, kept):
    _, main, other = decisions
    assert main[name] == other[name] == [f"{name}_1", last_step, stop, best, kept]


def test_rank_0_alone_has_a_folder_and_saves_what_is_replicated(decisions):
    folder, main, other = decisions
    assert (main["is_main"], other["is_main"], main["one_verdict saves"], other["one_verdict saves"]) == (
        True,
        False,
        [1, 3],
        [],
    )
    assert [path.name for path in folder.glob("runs/one_verdict*")] == ["one_verdict_1"]
    assert readers.from_csv(folder / "runs/one_verdict_1/metrics.csv").series == {"loss": [(1, 1), (2, 2), (3, 1.75)]}


def test_a_step_costs_one_collective_or_two_with_a_value_and_with_check_every_none_between_checks_and_saves(decisions):
    for rank in decisions[1:]:
        assert (rank["plain rounds"], rank["sparse rounds"]) == (sorted([3, *range(1, 13)]), [3, 3, 5, 10, 12])


def test_a_stopper_that_raises_does_not_cost_the_best_checkpoint(decisions):
    assert [rank["broken"] for rank in decisions[1:]] == [["ZeroDivisionError", [2]], ["RankError", [2]]]


def test_a_loop_of_ones_own_in_which_only_rank_0_logs(decisions):
    assert [rank["own"] for rank in decisions[1:]] == [[3, 1]] * 2


def test_nothing_is_restored_over_a_best_on_which_the_ranks_have_yet_to_decide(decisions):
    assert [rank["late"] for rank in decisions[1:]] == [["cannot restore yet", 2]] * 2


def test_the_mean_over_the_ranks_decides_and_is_what_is_stored(decisions):
    assert [rank["shards"] for rank in decisions[1:]] == [[None, [5, 15], 5]] * 2
    series = readers.from_csv(decisions[0] / "shards/metrics.csv").series
    assert series == {"loss": [(step, 20 - step) for step in range(1, 6)], "lr": [(step, 0) for step in range(1, 6)]}


def test_a_run_that_has_stopped_stays_so_on_all_ranks(decisions):
    assert [rank["stopped"] for rank in decisions[1:]] == [[3, 1, [1, 3]]] * 2


def test_the_runs_end_saves_the_last_step_and_counts_a_value_only_if_that_names_a_later_one(decisions):
    for rank in decisions[1:]:
        assert (rank["left"], rank["scored_again"], rank["zipped"]) == ([[3, -9], 3], [[2, -2], 2], [2])


def test_a_refusal_is_raised_on_all_ranks_once_the_step_is_saved(decisions):
    assert [rank["per_batch"] for rank in decisions[1:]] == [["StepError", [1, 2]]] * 2


def test_a_failure_on_one_rank_raises_on_every_rank_and_hangs_none():
    main, other = launch("""
        warnings.simplefilter("ignore", ResultbusWarning)

        def attempt(name, body, **config):
            try:
                with start({"dir": name, "trackers": [], "checkpoints": {"save": "every"}} | config) as run:
                    body(run)
            except Exception as error:
                say(**{name: f"{type(error).__name__}: {error}"})

        def failing_on(rank, wrap):
            def body(run):
                def save(folder):
                    if (RANK, step) == (rank, 20):
                        raise OSError("disk full")

                run.register(item=wrap(save))
                for step in run.steps(30):
                    pass
            return body

        attempt("replicated", failing_on(0, lambda save: Saver(save, id)))
        attempt("per_rank", failing_on(1, lambda save: PerRank(Saver(save, id))))
        attempt("together", failing_on(1, lambda save: Saver(save, id, all_ranks=True)))
        attempt("body", lambda run: [1 / (RANK - 1) for _ in run.steps(3)])
        attempt("gone", lambda run: list(run.steps(3)) if run.is_main else next(iter(run.steps(3))))
        attempt("apart", lambda run: run.checkpoint(RANK))
        attempt("replicated_again", id, dir="replicated")
    """)
    assert (main["replicated"], other["replicated"]) == (
        "OSError: disk full",
        "RankError: rank 0 failed while saving step 20: OSError: disk full",
    )
    for name in ("per_rank", "together"):
        assert (main[name], other[name]) == (
            "RankError: rank 1 failed while saving step 20: OSError: disk full",
            "OSError: disk full",
        )
    for name in ("replicated", "per_rank", "together"):
        assert [path.name for path in Path(name, "checkpoints").iterdir()] == ["step-00000010"]
    assert main["body"] == "RankError: rank 1 failed while training: ZeroDivisionError: division by zero"
    assert main["gone"] == "RankError: another rank has failed or has left the run while rank 0 was deciding on step 1"
    assert "rank 0 is deciding on step 0, but rank 1 is deciding on step 1" in main["apart"]
    assert all("already holds a run" in rank["replicated_again"] for rank in (main, other))


TRAINING = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")

    def job(folder, kind, die_at=None, steps=6, **config):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2))
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            model.unused = torch.nn.Parameter(torch.ones(2))
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer, position = torch.optim.Adam(model.parameters(), 0.1), Model()
        torch.manual_seed(RANK)
        every_other = {"save": {"type": "every", "frequency": 2}}
        with start({"dir": folder, "resume": True, "trackers": [], "checkpoints": every_other} | config) as run:
            def die(_):
                if step == die_at and RANK == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

            items = {"model": model, "optimizer": optimizer} if kind == "ddp" else {"model": sharded(model, optimizer)}
            run.register(**items, torch=torch, position=PerRank(position), trap=PerRank(Saver(die, id)))
            for step in run.steps(steps):
                position.weights += RANK + 1
                optimizer.zero_grad()
                model(torch.randn(8, 4) + position.weights).square().mean().backward()
                optimizer.step()
        whole = [getattr(weights, "full_tensor", weights.detach)().tolist() for weights in model.parameters()]
        say(**{folder: [run.resumed_step, whole]})
        return run, model
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_run_that_is_killed_in_one_ranks_save_resumes_to_the_weights_of_an_unbroken_one(kind):
    first = f'    job("unbroken", "{kind}")\n    job("broken", "{kind}", die_at=4)'
    unbroken, _ = launch(TRAINING + first, returncodes=[1, -signal.SIGKILL])
    assert "RankError" in Path("rank-0.log").read_text()
    resumed = launch(TRAINING + f'    job("broken", "{kind}")')
    assert [rank["broken"] for rank in resumed] == [[2, unbroken["unbroken"][1]]] * 2


def test_another_number_of_ranks_loads_sharded_state_but_not_what_is_per_rank():
    (two, _) = launch(
        TRAINING
        + """
    _, model = job("run", "fsdp")
    try:
        with start({"dir": "plain", "trackers": []}) as run:
            run.register(model=model)
            run.checkpoint(1, force=True)
    except Exception as error:
        say(plain=error)
    """
    )
    assert "register it with sharded()" in two["plain"]
    (one,) = launch(
        TRAINING
        + """
    warnings.filterwarnings("ignore", "'torch' .* is of 2 ranks, but this job has 1, so that random generator")
    try:
        job("run", "fsdp")
    except CheckpointError as error:
        say(refused=error)
    job("run", "fsdp", resume_items=["model", "torch"])
    """,
        size=1,
    )
    assert "is of 2 ranks, but this job has 1; list the other items in `resume_items`" in one["refused"]
    assert one["run"] == [6, two["run"][1]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lightning", {"strategy": "ddp", "devices": 2}),
        ("transformers", {"ddp_backend": "gloo", "batches": 2}),
    ],
)
def test_a_framework_stops_saves_and_resumes_on_all_ranks_by_the_mean_of_their_scores(name, options):
    ranks = launch(f"""
        from support import frameworks

        def fit(folder, epochs):
            means = [5.0, 3.0, 4.0, 2.0, 2.5, 6.0, 7.0, 1.0][:epochs]
            scores = [mean + (step if RANK else -step) * 4 for step, mean in enumerate(means)]
            config = {{"dir": folder, "resume": True, "stop": {{"type": "early_stopping", "patience": 3}}}}
            with start(config | {{"monitor": {{"metric": frameworks.KEYS["{name}"], "mode": "min"}}}}) as run:
                trained = frameworks.{name}(run.callback("{name}"), scores, **{options})
            last = trained.weights()
            run.restore("best")
            assert trained.weights() == trained.weights_at.get(4, trained.weights()) != last
            steps = [checkpoint.step for checkpoint in run.checkpoints]
            say(**{{folder: [run.stop and run.stop.step, run.best, steps, last]}}, trained=list(trained.weights_at))

        fit("unbroken", 8)
        fit("broken", 5)
        fit("broken", 8)
    """)
    assert ranks[0] == ranks[1]
    assert ranks[0]["unbroken"][:3] == ranks[0]["broken"][:3] == [7, [4, 2], [4, 7]]
    assert (ranks[0]["trained"], ranks[0]["broken"][3]) == ([6, 7], pytest.approx(ranks[0]["unbroken"][3], abs=1e-5))


def test_the_trainer_may_log_on_one_rank_only():
    ranks = launch("""
        import transformers
        from support import frameworks

        compute_loss = transformers.Trainer.compute_loss
        def noisy(trainer, model, *args, **kwargs):
            if RANK == 0 and model.training:
                trainer.log({"extra": 1.0})
            return compute_loss(trainer, model, *args, **kwargs)
        transformers.Trainer.compute_loss = noisy

        with start({"dir": "run"}) as run:
            frameworks.transformers(run.callback("transformers"), [1.0] * 3, ddp_backend="gloo", batches=2)
        say(kept=[checkpoint.step for checkpoint in run.checkpoints])
    """)
    assert ranks == [{"kept": [3]}] * 2


IN_BACKGROUND = """
    import errno, threading, time
    from safetensors.torch import load_file

    KEEP = [{"type": "best", "keep": 2, "items": ["model"]}, "last"]
    CHECKPOINTS = {"background": True, "save": {"type": "every", "frequency": 1}, "keep": KEEP}

    # Training's own group is for the loop's thread alone.
    def only_from_the_loop(function):
        def call(*arguments, **keywords):
            assert threading.current_thread() is threading.main_thread()
            return function(*arguments, **keywords)
        return call
    for name in ("allgather", "allreduce", "barrier", "broadcast", "gather", "scatter"):
        setattr(dist.ProcessGroup, name, only_from_the_loop(getattr(dist.ProcessGroup, name)))

    for kind in ("ddp", "fsdp"):
        job(f"{kind} blocking", kind)
        job(f"{kind} resumed", kind, steps=3, checkpoints={"background": True})
        run, model = job(f"{kind} resumed", kind, checkpoints={"background": True})
        whole = {key: getattr(each, "full_tensor", each.detach)().tolist() for key, each in model.state_dict().items()}
        export_weights(run.dir, f"{RANK}.safetensors", which="last")
        found = {key: each.tolist() for key, each in load_file(f"{RANK}.safetensors").items()}
        assert found == {key.removeprefix("module."): each for key, each in whole.items()}

    model, own = Model(), {}
    with start({"dir": "slim", "trackers": [], "monitor": LOSS, "checkpoints": CHECKPOINTS}) as run:
        run.register(model=model, own=PerRank(own))
        for step in run.steps(5):
            model.weights, own["step"] = step, step * 10 + RANK
            run.log_metrics({"loss": [5, 1, 2, 4, 3][step - 1]})
        say(slim=[[each.step for each in run.checkpoints], run.restore("best").step, model.weights, own])
    say(left=sorted(path.name for path in run.best_checkpoint.path.iterdir()))

    # Rank 0 takes long to slim. Rank 1 must not load meanwhile.
    from resultbus.training.checkpoints import store
    store._slim = lambda *arguments, slim=store._slim: time.sleep(0.3) or slim(*arguments)
    with start({"dir": "own", "trackers": [], "monitor": LOSS, "checkpoints": CHECKPOINTS}) as run:
        run.register(model=model, optimizer=(optimizer := Model()))
        for step in (1, 2):
            model.weights = optimizer.weights = step
            run.log_metrics({"loss": step}, step)
            run.checkpoint(step)
    say(own=[run.restore("best").step, model.weights, optimizer.weights])

    with start({"dir": "full", "trackers": [], "checkpoints": {"background": True}}) as run:
        run.register(own=PerRank(own))
        fsync, errors = os.fsync, []
        def fail(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.fsync = fail if RANK == 1 else fsync
        run.checkpoint(1, force=True)
        is_stored, os.fsync = run.flush(), fsync
        for step in (2, 3):
            try:
                run.checkpoint(step, force=True)
            except Exception as error:
                errors.append([step, type(error).__name__, "No space" in str(error)])
    say(full=[is_stored, errors, sorted(path.name for path in run.dir.glob("checkpoints/*"))])
"""


def test_background_saves_on_two_ranks():
    for rank, said in enumerate(launch(TRAINING + IN_BACKGROUND)):
        for kind in ("ddp", "fsdp"):
            assert said[f"{kind} resumed"] == [3, said[f"{kind} blocking"][1]]
        assert said["slim"] == [[2, 3, 5], 2, 2, {"step": 50 + rank}]
        assert said["own"] == [1, 1, 2]
        assert said["left"] == ["manifest.json", "model.pkl"]
        assert said["full"] == [False, [[2, ["RankError", "OSError"][rank], True]], ["step-00000003"]]
