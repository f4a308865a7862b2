"""Each kind of media in each backend, read back by the backend's own consumer, also after kills and outages."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from resultbus.trackers import MediaLogged, MemoryTracker, MLflowTracker, TensorBoardTracker, make_tracker
from resultbus.training import start
from support import quiet_run, readers, run_python, wait_for
from support.browser import opened
from support.cli import resultbus
from support.media import MARKUP, PIXELS, log_one_of_each, pixels_of

TABLE = {"columns": ["name", "score", "count"], "data": [[MARKUP, 0.5, None], ["b", None, 3]]}


def check_tensorboard(log_dir):
    from tensorboard.plugin_util import markdown_to_safe_html

    events = readers.accumulator(log_dir)
    (image,), (histogram,) = events.Images("val/picture"), events.Histograms("weights")
    assert (image.step, image.width, image.height) == (3, 5, 2)
    assert np.array_equal(pixels_of(image.encoded_image_string), PIXELS)
    stored = histogram.histogram_value
    assert (stored.min, stored.max, stored.num, stored.sum) == (0, 4, 4, 6)
    limits = [limit for limit, count in zip(stored.bucket_limit, stored.bucket, strict=True) for _ in range(int(count))]
    assert limits == [1 / 16, 17 / 16, 17 / 16, 4]
    text, table = (markdown_to_safe_html(readers.texts(log_dir, tag)[0][1]) for tag in ("sample", "scores"))
    assert text.startswith("<pre><code>&lt;img")
    assert table.count("<td>") == 6
    assert not any(tag in text + table for tag in ("<img", "<strong", "<a ", "<h1"))
    assert "media/files/notes-" in readers.texts(log_dir, "notes.txt")[0][1]


def check_mlflow(uri, run_id):
    stored, tags = readers.artifacts(uri, run_id), readers.client(uri).get_run(run_id).data.tags
    pictures = {name.split("+timestamp")[0] + name[-4:]: data for name, data in stored.items() if "images/" in name}
    assert pictures.keys() == {
        f"images/{key}+step+3{end}" for key in ("val~picture", "weights") for end in (".png", "webp")
    }
    assert np.array_equal(pixels_of(pictures["images/val~picture+step+3.png"]), PIXELS)
    assert stored["texts/sample/step-00000003.txt"].decode() == MARKUP
    assert sum(json.loads(stored["histograms/weights/step-00000003.json"])["counts"]) == 4
    assert json.loads(stored["tables/scores/step-00000003.json"]) == TABLE
    assert stored["files/notes.txt"] == b"as it was"
    assert len(stored) == 8
    assert tags["mlflow.loggedImages"] == "True"
    assert json.loads(tags["mlflow.loggedArtifacts"]) == [{"path": "tables/scores/step-00000003.json", "type": "table"}]


def test_a_call_is_one_event_and_the_journal_the_table_and_the_console_name_its_file(capsys):
    with start({"dir": "run", "trackers": ["console", "csv"]}) as run:
        run.bus.subscribe((heard := []).append)
        log_one_of_each(run)
        assert [event.kind for event in heard] == ["image", "text", "histogram", "table", "file"]
        events = list(heard)
    assert readers.media("run") == [(event.kind, event.key, event.step, event.read()) for event in events]
    assert events[-1].read() == b"as it was"
    rows = [(row["kind"], row["key"], row["text"]) for row in readers.csv_rows("run/metrics.csv")]
    printed = capsys.readouterr().out
    for event in events:
        assert (event.kind, event.key, event.path) in rows
        assert f"{event.kind} {event.key}  run/{event.path}" in printed


def test_a_table_without_a_run_keeps_the_files_beside_it():
    with make_tracker({"type": "csv", "path": "out/table.csv"}) as tracker:
        tracker.log_text("sample", "hello")
    assert Path("out", readers.csv_rows("out/table.csv")[1]["text"]).read_text() == "hello"


def test_tensorboard_has_each_kind():
    with TensorBoardTracker("tb") as tracker:
        log_one_of_each(tracker)
    check_tensorboard("tb")


def test_in_tensorboard_a_key_of_two_kinds_loses_neither():
    with TensorBoardTracker("tb") as tracker:
        tracker.log_metrics({"a": 1})
        tracker.log_histogram("a", [1])
        tracker.log_text("b", "text")
        tracker.log_metrics({"b": 1})
    tags = readers.accumulator("tb").Tags()
    assert (tags["scalars"], tags["histograms"], tags["tensors"]) == (["a", "b/scalar"], ["a/histogram"], ["b"])


def test_mlflow_has_each_kind_also_without_a_run_folder(server_uri):
    with MLflowTracker(server_uri, "media") as tracker:
        log_one_of_each(tracker)
    check_mlflow(server_uri, tracker.run_id)
    assert not Path(".resultbus").exists()


def test_in_mlflow_no_key_leaves_the_runs_artifacts(sqlite_uri):
    keys = ["../../../x", "/x", "a+step+9", "\N{GREEK SMALL LETTER ALPHA}" * 240, "a", "a/b"]
    Path("file").write_text("content")
    with MLflowTracker(sqlite_uri, "media") as tracker:
        for key in keys:
            tracker.log_image(key, PIXELS)
            tracker.log_text(key, "text")
            tracker.log_file("file", key)
    assert len(readers.artifacts(sqlite_uri, tracker.run_id)) == 4 * len(keys)


def test_media_survive_a_kill_and_an_outage_and_are_stored_once(gateway, server_uri):
    tracker = {"type": "mlflow", "tracking_uri": gateway.uri, "experiment": "killed media", "offline": True}
    script = f"""
        import os, resultbus
        from support.media import log_one_of_each

        log_one_of_each(resultbus.start({{"dir": "run", "trackers": [{tracker}, "tensorboard"]}}))
        os.kill(os.getpid(), 9)
    """
    run_python(script, -9)
    check_tensorboard("run/tensorboard")
    (cursor,) = Path("run/delivery").glob("*.json")
    before = cursor.read_bytes()
    for _ in range(2):
        cursor.write_bytes(before)
        resultbus("sync", "run")
        (remote,) = readers.runs_of(server_uri, "killed media")
        check_mlflow(server_uri, remote.info.run_id)


def test_an_artifact_store_that_fails_holds_up_no_metric(sqlite_uri, reports):
    Path("in the way").touch()
    readers.client(sqlite_uri).create_experiment("blocked", Path("in the way").absolute().as_uri())
    tracker = {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "blocked", "give_up_after": 0.5}
    with start({"dir": "run", "trackers": [tracker]}) as run:
        log_one_of_each(run)
        run.log_metrics({"loss": 1})
        wait_for(lambda: not run.flush(0.1) and "it fails on an upload" in "".join(reports()))
    remote = readers.client(sqlite_uri).get_run(run.trackers[0].run_id)
    assert remote.data.metrics == {"loss": 1}
    Path("in the way").unlink()
    resultbus("sync", "run")
    check_mlflow(sqlite_uri, remote.info.run_id)
    reports()


@pytest.mark.heavy
def test_wandb_has_each_kind_and_gives_its_run():
    with make_tracker({"type": "wandb", "dir": "wb"}) as tracker:
        log_one_of_each(tracker)
        tracker.log_image("../../../outside", PIXELS)
        folder = Path(tracker.run.dir)
    logged = {}
    for item in (item for record in readers.wandb_records("wb") for item in record.history.item):
        logged[tuple(item.nested_key) or (item.key,)] = json.loads(item.value_json)
    kinds = {key[0]: kind for key, kind in logged.items() if key[1:] == ("_type",)}
    assert kinds == {
        "val/picture": "image-file",
        "outside": "image-file",
        "sample": "html-file",
        "weights": "histogram",
        "scores": "table-file",
    }
    assert np.array_equal(pixels_of((folder / logged["val/picture", "path"]).read_bytes()), PIXELS)
    assert "&lt;img src=x" in (folder / logged["sample", "path"]).read_text()
    assert json.loads((folder / logged["scores", "path"]).read_text()) == TABLE
    assert [path.read_text() for path in folder.glob("media/files/notes-*")] == ["as it was"]
    assert tracker.run is None


def test_export_carries_them(sqlite_uri):
    with start({"dir": "run", "trackers": []}) as run:
        log_one_of_each(run)
    resultbus("export", "run", "--to", "journal", "-o", "copy/journal.jsonl")
    shutil.rmtree("run")
    resultbus("export", "copy", "--to", "tensorboard", "-o", "tb")
    resultbus("export", "copy", "--to", "mlflow", "-o", sqlite_uri, "--set", "experiment=exported")
    check_tensorboard("tb")
    check_mlflow(sqlite_uri, readers.runs_of(sqlite_uri, "exported")[0].info.run_id)


@pytest.mark.heavy
def test_the_report_shows_the_latest_as_text():
    with start({"dir": "run", "trackers": []}) as run:
        run.log_text("sample", "an earlier one", 1)
        log_one_of_each(run)
        run.log_text("<b>key</b>", "text")
    resultbus("report", "run")
    page = opened("report.html")
    assert (page["images"], page["elements"], page["loaded"]) == ([[5, 2]], 1, 0)
    assert page["code"] == [MARKUP, "text"]
    assert page["cells"][2:8] == [MARKUP, "0.5", "", "b", "", "3"]
    assert "<b>key</b>" in page["headings"]
    assert [(sum(bars["y"]), bars["is_drawn"]) for (bars,) in page["charts"]] == [(4, True)]


def job(last, dies_in=None, **config):
    """Saves every second step. The texts say which job logged them."""
    checkpoints = {"save": {"type": "every", "frequency": 2}}
    run, _ = quiet_run(dir="run", resume=True, checkpoints=checkpoints, **{"trackers": ["tensorboard"]} | config)
    with run:
        for step in run.steps(last):
            run.log_metrics({"loss": 1 / step})
            run.log_text("sample", f"job {last}")
            run.log_image("by batch", PIXELS + last, 10 * step)
            if step == dies_in:
                shutil.copytree("run", "frozen")
    if dies_in:
        shutil.rmtree("run")
        Path("frozen").rename("run")


def test_they_are_void_after_a_resume_like_any_value():
    job(9, dies_in=4)
    job(3)
    texts = [(step, content) for _, key, step, content in readers.media("run") if key == "sample"]
    assert texts == [(1, b"job 9"), (2, b"job 9"), (3, b"job 3")]
    shown = EventAccumulator("run/tensorboard", tensor_size_guidance={"text": 0}).Reload().Tensors("sample")
    assert [(each.step, each.tensor_proto.string_val[0].strip()) for each in shown] == texts
    images = readers.accumulator("run/tensorboard").Images("by batch")
    assert [(each.step, pixels_of(each.encoded_image_string).min()) for each in images] == [(10, 9), (20, 9), (30, 3)]


def test_verify_finds_a_file_that_has_changed_unless_it_is_void():
    job(9, dies_in=3)
    void = next(Path("run/media/texts").glob("sample-00000003-*"))
    job(3)
    void.unlink()
    resultbus("verify", "run")
    (path := next(Path("run/media/texts").glob("sample-00000002-*"))).write_text("job 8")
    outcome = resultbus("verify", "run", status=1)
    assert path.name in outcome.out + outcome.err


def test_they_are_synced_before_the_checkpoint_that_follows_them(monkeypatch):
    from resultbus.training.checkpoints import store

    monkeypatch.setattr(store, "sync_file", (synced := []).append)
    job(2)
    assert set(Path("run/media").absolute().rglob("*")) <= set(
        synced[: synced.index(Path("run/journal.jsonl").absolute())]
    )


def test_on_a_full_disk_they_are_held_and_written_in_order(monkeypatch, reports):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run, _ = quiet_run(dir="run", monitor=None)
    with run:
        with monkeypatch.context() as patch:
            patch.setattr("resultbus.trackers.file_tracker.write_content", full)
            run.log_text("sample", "held")
            run.log_metrics({"loss": 1})
            assert (run.flush(), readers.from_journal("run").series) == (False, {})
        assert run.flush()
    assert (readers.media("run"), len(reports())) == ([("text", "sample", 1, b"held")], 2)


def test_every_and_metrics_thin_them_and_the_last_is_kept():
    Path("file").write_text("content")
    with MemoryTracker(every=3, metrics="!debug/*") as tracker:
        for step in range(1, 8):
            tracker.log_text("sample", "text", step)
            tracker.log_text("sample", "text", step, prefix="debug")
            tracker.log_metrics({"sample": 1}, step)
            tracker.never_thin(["other"])
        tracker.log_file("file")
    stored = [(event.key, event.step) for event in tracker.events if type(event) is MediaLogged]
    assert stored == [("sample", 3), ("sample", 6), ("file", 0), ("sample", 7)]
    assert tracker.media("sample")[-1].read() == b"text"


def test_a_thinned_mlflow_gets_the_last_one_in_a_later_batch(sqlite_uri):
    tracker = {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "thin", "every": 2}
    with start({"dir": "run", "trackers": [tracker], "checkpoints": False}) as run:
        for step in run.steps(3):
            run.log_metrics({"loss": 1})
            run.log_text("a", f"at {step}")
        assert run.flush()
    assert sorted(readers.artifacts(sqlite_uri, run.trackers[0].run_id).values()) == [b"at 2", b"at 3"]
