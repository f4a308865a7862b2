"""A mirror's URL in the place of a run folder."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from resultbus.listeners import LogError, follow_log, read_log, read_runs
from resultbus.policies import replay
from resultbus.trackers import ConfigError, MetricsLogged
from resultbus.trackers.mirror.layout import read_indexes
from resultbus.training import CheckpointError, MirrorError, Saver, export_weights, follow_checkpoints, restore, start
from support import LOSS, ROOT, Model, kept, quiet_run, readers, train, wait_for
from support.buckets import die, is_file_of, step
from support.cli import resultbus

pytestmark = pytest.mark.heavy


@pytest.fixture
def mirrored(s3):
    run, model = quiet_run(dir="run", mirror=s3.url)
    with run:
        run.register(optimizer=Model())
        for number, loss in enumerate([5, 1, 4, 3], 1):
            step(run, model, number, loss)
    s3.requests.clear()
    return s3.url


def only_read(s3):
    return {request.kind for request in s3.requests} == {"download"}


def test_restore_downloads_only_the_items_that_it_loads(s3, mirrored):
    model = Model()
    for source, which, number in [
        (mirrored, "best", 2),
        (f"{mirrored}/", "last", 4),
        (mirrored, 2, 2),
        (f"{mirrored}/checkpoints/step-00000004", "best", 4),
    ]:
        assert restore(source, which, model=model).step == model.weights == number
    assert (s3.steps_moved("download"), only_read(s3)) == ([2, 4], True)
    assert (restore(mirrored).path / "optimizer.pkl").is_file()
    with pytest.raises(CheckpointError, match=f"^{mirrored}/checkpoints/step-00000002: unknown item 'ema'"):
        restore(mirrored, ema=model)
    with pytest.raises(CheckpointError, match=f"step-00000003 does not exist; choose from {mirrored}/checkpoints/"):
        restore(f"{mirrored}/checkpoints/step-00000003")


def test_a_url_without_a_run_and_a_store_that_is_down_are_told_apart(s3):
    with pytest.raises(CheckpointError, match=f"{s3.url} holds no run"):
        restore(s3.url)
    with pytest.raises(LogError, match=f"{s3.url}: holds no run"):
        list(read_log(s3.url))
    s3.go_down()
    for read in (restore, lambda url: next(follow_checkpoints(url))):
        with pytest.raises(MirrorError, match="403"):
            read(s3.url)
    with pytest.raises(LogError, match=rf"{s3.url}: cannot be read: .*403"):
        list(read_log(s3.url))


def test_restore_says_so_if_the_best_has_not_arrived(s3, reports):
    run, model = quiet_run(mirror={"url": s3.url, "lease": 0.4})
    with run:
        step(run, model, 1, 5)
        assert run.flush()
        gate = s3.hold(is_file_of(2))
        step(run, model, 2, 1)
        wait_for(lambda: b"step-00000002" in Path(run.dir, "journal.jsonl").read_bytes()[: s3.head().journal_bytes])
        assert restore(s3.url).step == 1
        assert "the run's best, checkpoints/step-00000002, has not reached its mirror" in reports()[0]
        assert "step-00000002 has not reached" in resultbus("verify", s3.url).out
        gate.open()
    assert restore(s3.url).step == 2


def test_another_run_starts_from_a_checkpoint_in_the_bucket(s3, mirrored):
    source = f"{mirrored}/checkpoints/step-00000002"
    run, model = quiet_run(dir="tuned", from_checkpoint=source, resume_items="model", monitor=None)
    with run:
        assert (model.weights, run.resumed_step, run.config["from_checkpoint"]) == (2, 0, source)
        assert (s3.steps_moved("download"), only_read(s3)) == ([2], True)
        run.register(optimizer=Model())
        assert run.restore(f"{mirrored}/checkpoints/step-00000004").step == model.weights == 4
    with pytest.raises(ConfigError, match=f"from_checkpoint: {mirrored} is not one checkpoint; choose from {source}, "):
        quiet_run(dir="refused", from_checkpoint=mirrored)
    with pytest.raises(ConfigError, match="unknown item 'ema'"):
        quiet_run(dir="refused", from_checkpoint=source, resume_items="ema")
    assert not Path("refused").exists()


def test_the_log_is_read_and_followed_without_a_checkpoint(s3):
    following = (event.metrics["loss"] for event in follow_log(s3.url, interval=0.05) if type(event) is MetricsLogged)
    run, model = quiet_run(dir="run", mirror=s3.url)
    with run:
        for number in range(1, 9):
            step(run, model, number, number)
            assert run.flush()
            assert next(following) == number
    s3.requests.clear()
    assert list(read_log(s3.url)) == list(read_log("run"))
    assert replay(s3.url, monitor=LOSS).best == (1, 1)
    assert only_read(s3)
    assert not any(request.step for request in s3.requests)


def test_a_reader_whose_pieces_are_replaced_meanwhile_reads_the_next_head(s3):
    run, model = quiet_run(dir="run", mirror=s3.url)

    def go_on_once(request):
        if request.kind == "download" and "/journal/" in request.key:
            s3.come_back()
            for number in range(2, 30):
                step(run, model, number, -number)
            assert run.flush()

    with run:
        step(run, model, 1, 1)
        assert run.flush()
        s3.before = go_on_once
        assert restore(s3.url).step == 29


def test_an_evaluator_gets_each_kept_checkpoint_in_order_through_an_outage(s3, reports):
    seen, loaded, on_disk = [], Model(), []

    def evaluate():
        for checkpoint in follow_checkpoints(s3.url, model=loaded, timeout=60):
            on_disk.append(len([*checkpoint.path.parent.glob("*/model.pkl")]))
            seen.append((checkpoint.step, loaded.weights))

    (evaluator := threading.Thread(target=evaluate, daemon=True)).start()
    run, model = quiet_run(mirror=s3.url, monitor=None, checkpoints={"keep": {"type": "last", "keep": 9}})
    with run:
        step(run, model, 1, 1)
        wait_for(lambda: seen)
        s3.before = lambda request: 403 if request.kind == "download" else None
        assert "trying on" in wait_for(reports)[0]
        s3.come_back()
        for number in (2, 3, 4):
            step(run, model, number, 1)
    evaluator.join(60)
    assert (seen, on_disk, evaluator.is_alive()) == ([(1, 1), (2, 2), (3, 3), (4, 4)], [1, 1, 1, 1], False)


def test_the_commands_take_the_url(s3, mirrored):
    flags = ["--monitor", "loss", "--mode", "min"]
    assert "loss 1 at step 2" in resultbus("replay", mirrored, *flags).out
    assert "would stop at step 3" in resultbus("watch", mirrored, *flags, "--patience", "1", "--dry-run").out
    resultbus("report", mirrored)
    assert mirrored.rpartition("/")[2] in Path("report.html").read_text("utf-8")
    resultbus("export", mirrored, "--to", "csv", "-o", "copy.csv")
    assert readers.from_csv("copy.csv").series == readers.from_journal("run").series
    assert resultbus("verify", mirrored).out == f"{mirrored}: the journal and 2 checkpoints are intact\n"
    assert "1 checkpoint is intact" in resultbus("verify", f"{mirrored}/checkpoints/step-00000002").out
    assert "holds no run" in resultbus("verify", f"{mirrored}-other", status=2).err
    assert only_read(s3)


def test_a_run_is_listed_as_running_for_as_long_as_its_job_renews_the_lease(s3):
    def listed(url):
        (row,) = read_runs(url)
        return row["run"], row["status"], row["step"], row["monitor"]

    run, model = quiet_run(dir="run", mirror={"url": s3.url, "lease": 3})
    step(run, model, 1, 1)
    assert run.flush()
    assert listed(s3.url) == (s3.url, "running", 1, "loss")
    die(run)
    assert listed(s3.url) == (s3.url, "killed", 1, "loss")
    train([2, 1], dir="other", mirror=f"{s3.url}-ended")
    assert listed(f"{s3.url}-ended/") == (f"{s3.url}-ended", "finished", 2, "loss")
    assert read_runs(f"{s3.url}-none")[0]["reason"] == f"{s3.url}-none holds no run"


def test_mirrors_are_ranked_within_their_sweeps(s3):
    losses = {"cifar/a": 4, "mnist/a": 3, "cifar/b": 2}
    for name, loss in losses.items():
        train([loss], dir=f"runs/{name[-1]}", mirror=f"{s3.url}/{name}")
        shutil.rmtree("runs")
    rows = read_runs(*(f"{s3.url}/{name}" for name in losses))
    assert [(row["best_value"], row["sweep"]) for row in rows] == [(2, 1), (4, 1), (3, 2)]
    resultbus("report", *(f"{s3.url}/{name}" for name in losses))
    assert ">Sweep</th>" in Path("report.html").read_text()


def test_verify_and_an_evaluator_name_the_url_of_a_damaged_checkpoint(s3, mirrored):
    (index,) = read_indexes(s3.bucket(), [s3.head().checkpoints["checkpoints/step-00000002"]])
    s3.bucket().delete([index.files["model.pkl"].key])
    damage = f"{mirrored}/checkpoints/step-00000002 is damaged"
    problem, summary = resultbus("verify", mirrored, status=1).out.splitlines()
    assert problem.startswith(damage)
    assert summary == f"{mirrored}: 1 checkpoint is damaged; the journal and 1 checkpoint are intact"
    with pytest.raises(CheckpointError, match=f"^{damage}"):
        next(follow_checkpoints(mirrored, model=Model()))


def test_verify_passes_over_a_checkpoint_that_the_job_deletes_meanwhile(s3):
    run, model = quiet_run(dir="run", mirror=s3.url)

    def go_on_once(request):
        if request.kind == "download" and request.key.endswith("model.pkl"):
            s3.come_back()
            step(run, model, 2, 0)
            assert run.flush()

    with run:
        step(run, model, 1, 1)
        assert run.flush()
        s3.before = go_on_once
        assert resultbus("verify", s3.url).out == f"{s3.url}: the journal is intact\n"
        assert s3.steps() == [2]


def test_tune_takes_urls(s3):
    for turn in range(3, 9):
        train([abs(number - turn) + 1 for number in range(30)], dir=f"runs/{turn}", mirror=f"{s3.url}/<name>")
    flags = ["--monitor", "loss", "--mode", "min", "--json"]
    of_urls = resultbus("tune", *(f"{s3.url}/{turn}" for turn in range(3, 9)), *flags).out
    assert of_urls.replace(s3.url, "runs") == resultbus("tune", *(f"runs/{turn}" for turn in range(3, 9)), *flags).out


def test_the_weights_come_from_the_bucket_without_the_optimizer(s3):
    with start(
        {"mirror": s3.url, "monitor": LOSS, "trackers": [], "checkpoints": {"keep": {"type": "best", "keep": 2}}}
    ) as run:
        run.register(model=(model := torch.nn.Linear(1, 1, bias=False)), optimizer=Model())
        for number in run.steps(2):
            torch.nn.init.constant_(model.weight, number)
            run.log_metrics({"loss": -number})
    resultbus("weights", s3.url, "-o", "best.safetensors")
    assert [checkpoint.step for checkpoint in export_weights(s3.url, "mean.safetensors", average=2)] == [2, 1]
    assert [load_file(f"{name}.safetensors")["weight"].item() for name in ("best", "mean")] == [2, 1.5]
    assert s3.steps_moved("download") == []


def test_sync_delivers_an_offline_run_from_its_mirror(s3, server_uri, experiment, reports):
    mlflow = {"type": "mlflow", "tracking_uri": server_uri, "experiment": experiment, "offline": True}
    train([2, 1], dir="run", mirror=s3.url, trackers=[mlflow])
    shutil.rmtree("run")
    for _ in range(2):
        assert "is up to date" in resultbus("sync", s3.url).out
    (remote,) = readers.runs_of(server_uri, experiment)
    assert readers.from_mlflow(server_uri, remote.info.run_id).series["loss"] == [(1, 2), (2, 1)]
    assert "logged offline" in reports()[0]


@pytest.mark.parametrize("fixture", ["mirror-1", "mirror-1-live"])
def test_a_mirror_of_each_format_version_opens_whole(s3, fixture, reports):
    """The fixture, and what is expected of it, never change."""
    stored = ROOT / "tests/fixtures" / fixture
    for path in (path for path in (stored / "bucket").rglob("*") if path.is_file()):
        s3.bucket().write(path.relative_to(stored / "bucket").as_posix(), path.read_bytes())
    assert readers.from_events(read_log(s3.url)).series["loss"] == [(1, 3), (2, 1), (3, 2), (4, 4)]
    assert "the journal and 2 checkpoints are intact" in resultbus("verify", s3.url).out

    for folder in ("empty", shutil.copytree(stored / "run", "with a stub")):
        if folder != "empty":  # Its stub names the URL at which the fixture was written.
            Path(folder, "checkpoints/step-00000002/.in-bucket/url").write_text(s3.url)
        notes, state = [], {}
        with start(stored / "run/config.yaml", {"dir": folder, "mirror": {"url": s3.url, "lease": 2}}) as run:
            saver = Saver(id, lambda files, notes=notes: notes.append((files / "größer 100%.txt").read_text()))
            run.register(model=state, notes=saver)
            assert (run.resumed_step, run.best, kept(run), state, notes) == (4, (2, 1), [2, 4], {"step": 4}, ["4"])
            restore(folder, model=state)
            assert state == {"step": 2}
    assert ["has not said that it ended" in report for report in reports()] == ([True] if "live" in fixture else [])
