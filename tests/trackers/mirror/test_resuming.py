"""Going on from the bucket: on an empty disk, and in a folder that is behind it, ahead of it or has diverged."""

import os
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.trackers import ConfigError, RunStarted
from resultbus.trackers.mirror import pull as fetching
from resultbus.training import CheckpointError, MirrorError, restore, start
from support import LOSS, Model, contents, kept, quiet_run, read_journal, readers, train, wait_for
from support.buckets import NOWHERE, aim_at, die, is_file_of, step
from support.cli import resultbus
from support.ranks import launch

pytestmark = pytest.mark.heavy

LOSSES = [5, 2, 3, 4, 6, 7, 8, 0]
WHOLE = ["manifest.json", "model.pkl", "resultbus.generators.pkl"]
POLICIES = {
    "stop": {"type": "early_stopping", "patience": 4},
    "checkpoints": {"save": {"type": "every", "frequency": 1}},
}


@pytest.fixture
def job(s3):
    def job(folder="run", until=None, losses=LOSSES, **config):
        """A job that ends in good order after step `until`, as at a preemption."""
        mirror = {"url": s3.url, "lease": 0.4}
        run, model = quiet_run(**{"dir": folder, "mirror": mirror, "resume": True} | POLICIES | config)
        with run:
            for number in run.steps(until or len(losses)):
                model.weights = number
                run.log_metrics({"loss": losses[number - 1]})
        return run, model

    return job


def about(reports, text):
    """The reports so far that have this text. Those about waiting for a lease are expected beside them."""
    others = [message for message in reports() if "gives no sign of life" not in message]
    assert all(any(part in message for part in text.split("|")) for message in others), others
    return others


def test_an_empty_disk_goes_on_like_an_unbroken_run_and_fetches_only_what_it_needs(s3, job):
    unbroken, _ = train(LOSSES, **POLICIES)
    job("first", until=4)
    s3.requests.clear()
    run, model = job("second")
    assert (run.resumed_step, run.stop, run.best, kept(run)) == (4, unbroken.stop, unbroken.best, kept(unbroken))
    best = run.best_checkpoint
    assert (best.step, best.metrics, best) == (2, {"loss": 2}, pickle.loads(pickle.dumps(run.checkpoints[0])))
    assert "step-00000002" in repr(best)
    assert s3.steps_moved("download") == [4]
    assert s3.steps_moved("upload") == [6] or s3.steps_moved("upload") == [5, 6]
    assert sorted(path.name for path in best.path.iterdir()) == WHOLE
    assert (run.restore("best").step, model.weights, s3.steps_moved("download")) == (2, 2, [4, 2])
    assert len({event.id for event in read_journal("second") if type(event) is RunStarted}) == 1
    assert s3.all_keys() == s3.named_keys()


def test_restore_and_verify_know_a_folder_whose_best_is_still_in_the_bucket(s3, job):
    job("first", until=4)
    job("second", until=5)
    assert f"has its model.pkl only in {s3.url}" in resultbus("verify", "second").out
    restore("second", model=(model := Model()))
    assert model.weights == 2
    assert f"has its random generators only in {s3.url}" in resultbus("verify", "second").out
    assert restore("second").path.is_dir()
    assert resultbus("verify", "second").out == "second: the journal and 2 checkpoints are intact\n"


def test_tensorboard_and_the_table_are_whole_again_and_mlflow_keeps_its_run(s3, job, server_uri, experiment, reports):
    mlflow = {"type": "mlflow", "tracking_uri": server_uri, "experiment": experiment, "log_best_checkpoint": True}
    config = {"trackers": ["tensorboard", "csv", mlflow], "params": {"lr": 0.1}}
    for folder, resumed, last in (("first", 0, 3), ("second", 2, 5)):  # Each logs a step that it does not save.
        mirror = {"url": s3.url, "lease": 0.4}
        run, model = quiet_run(dir=folder, mirror=mirror, resume=True, **config)
        for number in range(resumed + 1, last):
            step(run, model, number, LOSSES[number - 1])
        run.log_metrics({"loss": 99}, last)
        assert run.flush()
        die(run)
    job("third", **config)
    expected = list(enumerate(LOSSES[:6], 1))
    assert readers.from_tensorboard("third/tensorboard").series["loss"] == expected
    assert readers.from_csv("third/metrics.csv").series == {"loss": expected}
    assert (
        "lr"
        in readers.from_csv("third/metrics.csv").params.keys() & readers.from_tensorboard("third/tensorboard").params
    )
    (remote,) = readers.runs_of(server_uri, experiment)
    assert readers.from_mlflow(server_uri, remote.info.run_id).series["loss"] == sorted([*expected, (3, 99), (5, 99)])
    artifacts = readers.client(server_uri).list_artifacts(remote.info.run_id, "best_checkpoint")
    assert sorted(Path(each.path).name for each in artifacts) == WHOLE
    about(reports, "nothing else")


def test_the_run_keeps_its_id_if_none_of_its_journal_had_arrived(s3, job, reports):
    s3.before = lambda request: 403 if "/journal/" in request.key else None
    run, _ = quiet_run(dir="first", mirror={"url": s3.url, "lease": 0.4}, monitor=None)
    die(run)
    s3.come_back()
    job("second")
    assert next(read_journal("second")).id == next(read_journal("first")).id
    about(reports, "is paused")


def test_a_job_goes_back_to_a_checkpoint_whose_best_has_arrived(s3, job, reports):
    run, model = quiet_run(dir="first", mirror={"url": s3.url, "lease": 0.4})
    step(run, model, 1, 5)
    assert run.flush()
    gate = s3.hold(is_file_of(2))
    step(run, model, 2, 2)
    step(run, model, 3, 3)
    gate.await_request()
    wait_for(lambda: s3.journal() == (run.dir / "journal.jsonl").read_bytes())
    die(run)
    s3.come_back()
    run, model = job("second")
    assert (run.resumed_step, run.restore("best").step, model.weights) == (1, 2, 2)
    assert "checkpoints of these steps reached" in " ".join(about(reports, "reached|is gone|is paused|has resumed"))
    assert s3.all_keys() == s3.named_keys()


@pytest.mark.parametrize("fault", ["refused", "forbidden", "in the download", "no such bucket"])
def test_a_bucket_that_cannot_be_reached_is_an_error_and_no_fresh_start(s3, job, fault):
    job("first", until=4)
    before = s3.head()
    if fault == "refused":
        aim_at(NOWHERE)
    s3.before = lambda request: 403 if fault == "forbidden" or request.key.endswith(".pkl") else None
    config = {"mirror": "s3://no-such-bucket/run"} if fault == "no such bucket" else {}
    with pytest.raises(MirrorError, match="cannot use s3://"):
        job("second", **config)
    assert fault == "in the download" or not Path("second").exists()
    assert (s3.head().journal, s3.head().checkpoints, s3.head().writer) == (before.journal, before.checkpoints, None)
    aim_at(s3.server_port)
    s3.come_back()
    assert job("second")[0].resumed_step == 4


@pytest.mark.parametrize("damage", ["changed", "shorter", "missing"])
def test_a_checkpoint_that_is_damaged_in_the_bucket_is_passed_over(s3, job, damage, reports):
    job("first", until=4)
    (key,) = (key for key in s3.all_keys() if "step-00000004" in key and key.endswith("model.pkl"))
    data = s3.bucket().read(key)[0]
    if damage == "missing":
        s3.bucket().delete([key])
    else:
        s3.bucket().write(key, data[:-1] + b"!" * (damage == "changed"))
    assert f"{key} is missing, or no longer has the checksum" in resultbus("verify", s3.url, status=1).out
    run, _ = job("second")
    assert (run.resumed_step, run.stop.step, run.best.step) == (2, 6, 2)
    assert len(about(reports, "it is passed over")) == 1


def test_if_all_are_damaged_it_does_not_start_afresh(s3, job):
    job("first", until=4)
    s3.bucket().delete([key for key in s3.all_keys() if key.endswith("manifest.json")])
    with pytest.raises(CheckpointError, match="no other to resume from"):
        job("second")
    assert s3.steps() == [2, 4]


def test_a_journal_that_is_damaged_in_the_bucket_is_an_error(s3, job):
    job("first", until=4)
    s3.bucket().write(s3.head().journal[0].key, b"{}")
    with pytest.raises(MirrorError, match="jsonl is missing, or no longer has the checksum"):
        job("second")
    assert "no longer has the checksum" in resultbus("verify", s3.url, status=1).out


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is damaged"),
        (b'{"format": "resultbus-mirror", "version": 2}', "has mirror format 2; this resultbus reads up to 1"),
        (b'{"format": "resultbus-mirror", "version": 1, "run_id": "a", "checkpoints": {"../x": {}}}', "is damaged"),
        (None, "but not the head.json that names them"),
    ],
)
def test_a_head_that_is_unusable_or_lost_is_an_error(s3, job, content, problem):
    job("first", until=2)
    s3.bucket().delete(["head.json"]) if content is None else s3.bucket().write("head.json", content)
    before = s3.all_keys()
    with pytest.raises((MirrorError, ConfigError), match=problem):
        job("second")
    assert (s3.all_keys(), Path("second").exists()) == (before, False)


def test_a_folder_that_is_ahead_goes_on_at_once_and_the_bucket_catches_up(s3, job, reports):
    run, model = quiet_run(dir="run", mirror=s3.url)
    step(run, model, 1, 5)
    assert run.flush()
    s3.hold(lambda request: True)
    step(run, model, 2, 2)
    die(run)
    s3.come_back()
    assert job()[0].resumed_step == 2
    assert reports() == []
    assert (s3.steps(), s3.journal()) == ([2, 6], Path("run/journal.jsonl").read_bytes())


def test_a_folder_that_is_behind_is_completed(s3, job):
    config = {"trackers": ["csv", "tensorboard"]}
    job("first", until=3, **config)
    job("second", until=5, **config)
    s3.requests.clear()
    run, model = job("first", **config)
    assert (run.resumed_step, kept(run), run.restore().step, model.weights) == (5, [2, 6], 2, 2)
    assert s3.steps_moved("download") == [5]
    for stored in (readers.from_csv("first/metrics.csv"), readers.from_tensorboard("first/tensorboard")):
        assert stored.series["loss"] == list(enumerate(LOSSES[:6], 1))
    assert "is ahead of this folder" in resultbus("sync", "second").out


def diverge(s3, job):
    """Returns the files of the folder `first`, in which a job has trained two steps that the bucket never got."""
    job("first", until=2, trackers=["csv"])
    job("first", until=4, trackers=["csv"], mirror=None, losses=[5, 2, 1, 0])
    Path("first/notes.txt").write_text("mine")
    job("second", until=3)
    return {path.relative_to("first"): data for path, data in contents("first").items()}


def test_a_folder_that_has_diverged_is_set_aside(s3, job, reports):
    files = diverge(s3, job)
    assert "another job has gone on there" in resultbus("sync", "first", status=1).err
    run, model = job("first", trackers=["csv"])
    assert (run.resumed_step, run.best, run.restore().step) == (3, (2, 2), 2)
    (message,) = about(reports, "has gone another way")
    assert str(Path("first/diverged-1").absolute()) in message
    for path, data in files.items():
        assert Path("first", "" if path.name in ("notes.txt", "mirror.json") else "diverged-1", path).exists()
        assert path.name == "mirror.json" or data in contents("first").values()
    assert restore("first/diverged-1", model=model).step == model.weights == 4
    assert readers.from_csv("first/metrics.csv").series == readers.from_journal("first").series


@pytest.mark.parametrize("moved", range(4))
def test_an_interrupt_while_it_is_set_aside_does_no_harm(s3, job, moved, reports, monkeypatch):
    diverge(s3, job)
    calls, rename = iter(range(moved)), Path.rename

    def interrupted(self, target):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(fetching.Path, "rename", interrupted)
        job("first")
    assert job("first")[0].resumed_step == 3
    assert [path.name for path in Path("first").glob("*diverged*")] == ["diverged-1"]
    assert restore("first/diverged-1", model=Model()).step == 4
    about(reports, "has gone another way")


def test_checkpoints_that_were_removed_by_hand_come_back(s3, job):
    job(until=4)
    shutil.rmtree("run/checkpoints")
    run, _ = job()
    assert (run.resumed_step, kept(run)) == (4, [2, 6])


def test_a_run_can_get_a_mirror_later_and_move_to_another(s3, job):
    job("first", until=3, mirror=None)
    job("first", until=4)
    job("second", until=5)
    job("second", mirror=f"{s3.url}-new")
    s3.bucket().delete(s3.all_keys())
    restore(f"{s3.url}-new", model=(model := Model()))
    assert (model.weights, s3.steps(f"{s3.url}-new")) == (2, [2, 6])


def test_another_run_in_the_folder_is_refused_and_left_alone(s3, job):
    job("first", until=2)
    train([1], dir="other")
    before = contents("other"), s3.head()
    with pytest.raises(ConfigError, match=f"mirror: {s3.url} holds another run than"):
        job("other")
    assert (contents("other"), s3.head()) == before


def test_a_checkpoint_that_is_only_in_the_bucket_is_not_fetched_to_be_slimmed(s3):
    def job(folder, steps):
        keep = [{"type": "best", "items": "model"}, {"type": "last", "keep": 2}]
        run, model = quiet_run(dir=folder, mirror=s3.url, resume=True, checkpoints={"keep": keep})
        with run:
            run.register(optimizer=Model())
            for number in steps:
                step(run, model, number, number)
        return run

    job("first", [1, 2])
    s3.requests.clear()
    assert kept(job("second", [3, 4])) == [1, 3, 4]
    assert s3.steps_moved("download") == [2, 2]


def test_ranks_share_the_folder_and_rank_0_mirrors(s3):
    script = f"""
        import psutil, random, shutil
        for folder, last in (("first", 3), ("second", 5)):
            with start({{"dir": folder, "mirror": "{s3.url}", "resume": True, "monitor": LOSS, "trackers": []}}) as run:
                model, own = Model(), Model()
                run.register(model=model, own=PerRank(own))
                say(**{{folder: [run.resumed_step, own.weights, len(psutil.Process().children())]}})
                for step in run.steps(last):
                    model.weights, own.weights = step, 10 * step + RANK
                    run.log_metrics({{"loss": abs(step - 2)}})
                run.restore("best")
                say(best=[model.weights, own.weights])
    """
    results = launch(script)
    assert [each["second"] for each in results] == [[3, 30, 1], [3, 31, 0]]
    assert [each["best"] for each in results] == [[2, 20], [2, 21]]
    assert (s3.steps(), s3.steps_moved("download")) == ([2, 5], [3, 3, 3, 2, 2, 2])


def test_a_framework_goes_on_from_the_bucket_and_tests_its_best(s3):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return -self.weight.sum()

        def validation_step(self, batch):
            self.log("loss", abs(self.current_epoch - 1.0), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for folder, epochs in (("first", 3), ("second", 5)):
        with start({"dir": folder, "mirror": s3.url, "resume": True, "monitor": LOSS, "trackers": []}) as run:
            module, callback = Module(), run.callback("lightning")
            trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], accelerator="cpu", **quiet)
            trainer.fit(module, [1], [1], ckpt_path=callback.resume_path)
            assert module.weight.item() == epochs
            assert 2 not in s3.steps_moved("download", ".ckpt")
            trainer.validate(module, [1], ckpt_path="best", verbose=False)
            assert module.weight.item() == 2
    assert s3.steps_moved("download", ".ckpt") == [3, 2]


def test_a_step_that_is_trained_again_replaces_its_checkpoint_in_the_bucket_too(s3):
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 9}}
    run, model = quiet_run(dir="first", mirror=s3.url, resume=True, checkpoints=checkpoints)
    with run:
        for number, loss in [(1, 5), (2, 0), (3, 50), (2, 4)]:
            if loss == 4:
                run.restore(1)
            model.weights = loss
            run.log_metrics({"loss": loss}, number)
            run.end_step(number)
            assert run.flush()
    again, model = quiet_run(dir="second", mirror=s3.url, resume=True, checkpoints=checkpoints)
    with again:
        assert (again.resumed_step, model.weights, again.best) == (2, 4, (2, 4))
        assert [checkpoint.step for checkpoint in again.checkpoints] == [1, 2]


@pytest.mark.parametrize(
    ("other", "problem"),
    [({"folder": "cifar/0"}, "whose `dir` is mnist/0, and this job's is cifar/0"), ({"params": {"lr": 2}}, "lr was 1")],
)
def test_another_experiment_is_refused_before_it_takes_the_mirror_over(s3, job, other, problem):
    first = {"folder": "mnist/0", "mirror": {"url": f"{s3.url}/<name>", "lease": 0.4}, "params": {"lr": 1}}
    job(until=2, **first)
    shutil.rmtree("mnist")
    s3.requests.clear()
    with pytest.raises(ConfigError, match=problem):
        job(**first | other)
    assert (list(Path().glob("*/0")), s3.steps_moved("upload"), s3.steps_moved("download")) == ([], [], [])
    assert job(until=3, **first)[0].resumed_step == 2


def test_a_numbered_folder_goes_on_under_its_number_on_an_empty_disk(s3, job):
    mirror = {"url": f"{s3.url}/<name>", "lease": 0.4}
    job("runs/run_<autoindex>", until=2, mirror=mirror, resume=False)
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    assert job("runs/run_1", until=3, mirror=mirror)[0].resumed_step == 2
