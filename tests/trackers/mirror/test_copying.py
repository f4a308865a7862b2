"""What reaches the bucket, in which order, and what the loop and the console notice of it."""

import json
import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from resultbus.listeners import read_log
from resultbus.trackers import CheckpointSaved, DataLossError, MirrorUpdated
from resultbus.trackers.mirror import commits, job, push, writer
from resultbus.trackers.mirror.layout import read_blob
from resultbus.training import Saver, restore, start
from support import LOSS, Model, change_a_byte, contents, kept, quiet_run, read_journal, run_python, train, wait_for
from support.buckets import is_file_of, step
from support.cli import resultbus
from support.helper import refuse

pytestmark = pytest.mark.heavy

EVERY_STEP = {"save": {"type": "every", "frequency": 1}}


@pytest.mark.parametrize("background", [False, True])
def test_at_the_end_the_bucket_has_the_run_and_nothing_else(s3, background):
    run, _ = train([5, 1, 4, 3], dir="run", mirror=s3.url, checkpoints=EVERY_STEP | {"background": background})
    head = s3.head()
    assert s3.steps() == kept(run) == [2, 4]
    assert (head.best, head.writer) == ("checkpoints/step-00000002", None)
    assert s3.journal() == Path("run/journal.jsonl").read_bytes()
    assert read_blob(s3.bucket(), head.files["config.yaml"]) == Path("run/config.yaml").read_bytes()
    assert s3.all_keys() == s3.named_keys()
    assert not Path("run/.mirroring").exists()


def test_the_name_of_the_folder_completes_the_url(s3):
    runs = [train([1], dir="runs/trial_<autoindex>", mirror=f"{s3.url}/<name>/")[0] for _ in range(2)]
    assert [s3.steps(f"{s3.url}/trial_{number}") for number in (1, 2)] == [[1], [1]]
    assert runs[1].config["mirror"] == {"url": f"{s3.url}/<name>", "lease": 60}
    assert ("Mirror", f"{s3.url}/trial_2") in runs[1].views()


def test_the_loop_does_not_wait_and_checkpoints_that_came_and_went_are_skipped(s3):
    run, model = quiet_run(mirror=s3.url)
    with run:
        gate = s3.hold(is_file_of(1))
        step(run, model, 1, 9)
        gate.await_request()
        for number, loss in enumerate([8, 2, 7, 6, 5], 2):
            step(run, model, number, loss)
        assert not run.flush(0.2)
        assert s3.steps() == []
        gate.open()
        # The run has deleted it meanwhile. Were it given up, a slow link would never get one across.
        wait_for(lambda: s3.steps() == [3, 6])
        assert run.flush()
    assert s3.steps_moved("upload") == [1, 6, 3]
    assert s3.all_keys() == s3.named_keys()


def test_each_head_has_a_checkpoint_with_its_best_and_all_that_it_names(s3):
    losses, heads = [9, 8, 2, 7, 6, 1, 5, 4], []

    def check(request):
        if request.kind == "commit":
            head = json.loads(request.body)
            heads.append(sorted(each["step"] for each in head["checkpoints"].values()))
            positions = [each["position"] for each in head["checkpoints"].values()]
            missing.extend(position for position in positions if position > sum(of["bytes"] for of in head["journal"]))
        if request.kind in ("commit", "delete") and len(heads) > 1:
            with one_at_a_time:
                missing.extend(s3.named_keys() - s3.all_keys() if request.kind == "delete" else ())

    missing, one_at_a_time = [], threading.Lock()
    s3.bucket()
    s3.after = check
    run, model = quiet_run(mirror=s3.url)
    with run:
        for number, loss in enumerate(losses, 1):
            step(run, model, number, loss)
            if number in (1, 2, 5, 7):
                assert run.flush()
    assert missing == []
    held = heads[heads.index([1]) :]
    assert all(held)
    for steps in held:
        assert losses.index(min(losses[: steps[-1]])) + 1 in steps


def test_at_the_end_an_upload_gives_way_to_the_newest_checkpoint(s3):
    def save(folder):
        for name in range(130):
            (folder / f"{name}.part").write_bytes(b"x")

    run, model = quiet_run(mirror=s3.url, checkpoints={"keep": {"type": "last", "keep": 2}} | EVERY_STEP, monitor=None)
    with run:
        run.register(parts=Saver(save, id))
        s3.before = lambda request: (
            time.sleep(0.05) if request.step == 1 and s3.steps_moved("upload")[-1:] != [2] else None
        )
        step(run, model, 1, 1)
        wait_for(lambda: s3.steps_moved("upload", ".part"))
        step(run, model, 2, 1)
    assert s3.steps_moved("upload", "manifest.json") == [2, 1]
    assert s3.steps() == [1, 2]
    assert s3.all_keys() == s3.named_keys()


def test_a_checkpoint_that_is_slimmed_is_not_sent_again_and_loses_its_files_there_too(s3):
    run, model = quiet_run(mirror=s3.url, checkpoints={"keep": [{"type": "best", "items": "model"}, "last"]})
    with run:
        run.register(optimizer=Model())
        step(run, model, 1, 1)
        assert run.flush()
        gate = s3.hold(is_file_of(2))
        step(run, model, 2, 5)
        gate.await_request()
        restore(s3.url, "last", optimizer=Model())  # It stays whole there until its successor has arrived.
        gate.open()
    assert s3.steps_moved("upload", "model.pkl") == [1, 2]
    assert sorted(key.rpartition("/")[2] for key in s3.all_keys() if "step-00000001" in key and ".pkl" in key) == [
        "model.pkl"
    ]
    assert s3.all_keys() == s3.named_keys()
    restore(s3.url, model=(best := Model()))
    assert best.weights == 1


def test_a_savers_files_come_back_whatever_their_names_and_sizes(s3):
    names = ["a b.bin", "100%", "ü#?*.x", "deep/er/.hidden", os.fsdecode(b"not-utf8-\xff"), "back\\slash", "empty"]

    def save(folder):
        (folder / "deep/er").mkdir(parents=True)
        (folder / "nothing inside").mkdir()
        for name in names:
            (folder / name).write_bytes(b"" if name == "empty" else os.fsencode(name))
        (folder / "large").write_bytes(os.urandom(17_000_001))

    with quiet_run(dir="run", mirror=s3.url, monitor=None)[0] as run:
        run.register(files=Saver(save, id))
        saved = run.checkpoint(1, force=True).path
    fetched = restore(s3.url, "last").path
    assert {path.relative_to(fetched): data for path, data in contents(fetched).items()} == {
        path.relative_to(saved): data for path, data in contents(saved).items()
    }
    assert (fetched / "files/nothing inside").is_dir()


def test_a_file_system_without_hard_links_is_mirrored_too(s3, set_in_both):
    set_in_both(os, "link", refuse)
    train([3, 1, 2], mirror=s3.url, checkpoints=EVERY_STEP)
    assert s3.steps() == [2, 3]


def test_a_damaged_checkpoint_does_not_replace_an_intact_one(s3, reports):
    run, model = quiet_run(mirror=s3.url, monitor=None)
    with run:
        step(run, model, 1, 1)
        assert run.flush()
        with run.bus.subscribe(lambda event: change_a_byte(run.dir / event.path / "model.pkl"), CheckpointSaved):
            step(run, model, 2, 1)
        assert not run.flush()
        assert (kept(run), s3.steps()) == ([2], [1])
        assert "model.pkl no longer has the checksum" in reports()[0]
        step(run, model, 3, 1)
    assert s3.steps() == [3]
    assert s3.all_keys() == s3.named_keys()


def test_removing_the_only_checkpoint_by_hand_does_not_empty_the_bucket(s3, set_in_both):
    set_in_both(push, "_SECONDS_UNTIL_ANNOUNCED", 0)
    run, model = quiet_run(mirror=s3.url, monitor=None)
    with run:
        step(run, model, 1, 1)
        assert run.flush()
        with run.bus.subscribe(lambda event: (run.dir / event.path).rename("elsewhere"), CheckpointSaved):
            step(run, model, 2, 1)
    assert s3.steps() == [1]


def test_a_journal_that_keeps_growing_stays_in_few_pieces(s3, set_in_both):
    set_in_both(commits, "_LARGEST_PIECE", 4000)
    with quiet_run(dir="run", mirror=s3.url, checkpoints=False)[0] as run:
        for number in range(60):
            run.log_metrics({"loss": number})
            assert run.flush()
        assert len(s3.head().journal) <= 8
        for number in range(300):
            run.log_metrics({"loss": number})
    assert max(piece.bytes for piece in s3.head().journal) < 4200
    assert s3.journal() == Path("run/journal.jsonl").read_bytes()
    assert s3.all_keys() == s3.named_keys()


def test_an_outage_is_reported_and_made_good(s3, reports):
    messages = []
    run, model = quiet_run(mirror=s3.url)
    with run:
        s3.go_down()
        step(run, model, 1, 1)
        assert not run.flush(0.5)
        wait_for(lambda: messages.extend(reports()) or len(messages) == 2)
        s3.come_back()
        assert run.flush()
        assert s3.steps() == [1]
    messages += reports()
    assert any(f"delivery to {s3.url} is paused" in message for message in messages)
    assert any(f"delivery to {s3.url} has resumed" in message for message in messages)


def test_a_commit_whose_answer_is_lost_is_not_taken_for_another_jobs(s3):
    lost = []

    def lose_some(request):
        if request.kind == "commit" and len(lost) < 6 and request.body not in lost:
            lost.append(request.body)
            return 503
        return None

    s3.after = lose_some
    run, _ = train([3, 1, 2], mirror=s3.url, checkpoints=EVERY_STEP)
    assert (run.stop, s3.steps()) == (None, [2, 3])
    assert len(lost) > 2


def test_sync_finishes_what_the_end_of_the_run_gave_up_on(s3, set_in_both, reports):
    set_in_both(job, "GIVE_UP_SECONDS", 0.3)
    set_in_both(writer, "_SECOND_CHANCE_SECONDS", 0.3)
    run, model = quiet_run(dir="run", mirror=s3.url)
    assert "is left to the job that is running" in resultbus("sync", "run").out
    s3.go_down()
    step(run, model, 1, 1)
    with pytest.raises(DataLossError, match="It has no checkpoint"):
        run.end_run()
    assert not run.flush()
    assert all("is paused" in message for message in reports())
    assert "cannot use" in resultbus("sync", "run", status=1).err
    s3.come_back()
    assert f"{s3.url} is up to date" in resultbus("sync", "run").out
    assert (s3.steps(), s3.head().writer) == ([1], None)
    assert s3.journal() == Path("run/journal.jsonl").read_bytes()


def test_what_is_logged_after_the_end_gets_there_too(s3):
    run, _ = train([1], dir="run", mirror=s3.url)
    run.log_metrics({"test": 0.5})
    assert run.flush()
    assert list(read_log(s3.url)) == list(read_log("run"))
    assert s3.head().writer is None


def test_a_bucket_that_is_emptied_under_the_run_is_filled_again(s3, reports):
    run, model = quiet_run(dir="run", mirror=s3.url)
    with run:
        step(run, model, 1, 1)
        assert run.flush()
        s3.bucket().delete(s3.all_keys())
        step(run, model, 2, 5)
        assert run.flush()
        assert run.should_stop(2) is None
    assert s3.steps() == [1, 2]
    assert s3.all_keys() == s3.named_keys()
    assert any("has been emptied" in message for message in reports())
    resultbus("verify", s3.url)


def test_a_preemption_waits_for_the_bucket_before_the_loop_ends(s3):
    run, _ = quiet_run(mirror=s3.url, stop="preemption")
    s3.before = lambda request: time.sleep(0.3) if request.step else None
    with run:
        for number in run.steps(9):
            run.log_metrics({"loss": -number})
            if number == 3:
                for process in _children():  # A scheduler signals each process of the job.
                    process.send_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
        assert (run.stop.reason, s3.steps()) == ("preemption", [3])


def _children():
    return [
        child for child in psutil.Process().children() if child.cmdline()[1:2] and "transfers.py" in child.cmdline()[1]
    ]


def test_a_client_that_is_killed_is_replaced_and_none_outlives_the_run(s3, reports):
    before = set(_children())
    run, model = quiet_run(mirror=s3.url)
    with run:
        for process in set(_children()) - before:
            process.kill()
        step(run, model, 1, 1)
    assert set(_children()) == before
    assert s3.steps() == [1]


def test_a_timer_reserves_the_time_of_the_upload(s3):
    run, model = quiet_run(mirror=s3.url, stop={"type": "timer", "duration": "1h", "reserve": "1s"})
    s3.before = lambda request: time.sleep(0.5) if is_file_of(1)(request) else None
    with run:
        for number in run.steps(2):
            step(run, model, number, -number)
            assert run.flush()
        assert run.timer.state_dict()["save_seconds"] >= 0.5


def test_the_console_says_how_far_the_mirror_is(s3, monkeypatch, capsys):
    monkeypatch.setattr(job, "_LAG_SECONDS", 2)
    with start(
        {
            "dir": "run",
            "mirror": {"url": s3.url, "lease": 1},
            "monitor": LOSS,
            "trackers": {"type": "console", "interval": 0},
        }
    ) as run:
        run.register(model=Model())
        for number in run.steps(5):
            if number == 2:
                assert run.flush()
                gate = s3.hold(is_file_of(2))
            if number == 3:
                time.sleep(2.1)
            run.log_metrics({"loss": -number})
        gate.open()
    output = capsys.readouterr().out
    assert re.search(r"step 3/5 .*mirror at 1, \S+s behind", output), output
    assert f"Mirror           {s3.url}" in output
    assert any(each.step == 1 and each.seconds_behind for each in read_journal("run") if type(each) is MirrorUpdated)


def test_forked_data_loader_workers_are_unharmed_and_may_use_the_client_themselves(s3):
    run_python(
        f"""
        import sys, torch
        from resultbus import start

        class Objects(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                from obstore.store import from_url

                assert not run.flush(0)
                return len(from_url("{s3.url}", client_options={{"allow_http": True}}).get("head.json").bytes())

        with start({{"mirror": "{s3.url}", "trackers": [], "checkpoints": {EVERY_STEP}}}) as run:
            run.register(model=torch.nn.Linear(2, 2))
            lasting = torch.utils.data.DataLoader(Objects(), num_workers=1, persistent_workers=True, timeout=60)
            for step in run.steps(3):
                fresh = torch.utils.data.DataLoader(Objects(), num_workers=2, timeout=60)
                assert all(size > 0 for loader in (lasting, fresh) for size in loader)
                assert run.flush()
        assert "obstore" not in sys.modules
        """
    )
    assert (s3.steps(), s3.head().writer) == ([3], None)


def test_a_script_that_just_exits_is_mirrored_to_its_end(s3):
    run_python(
        f"""
        from resultbus import start
        run = start({{"mirror": "{s3.url}", "trackers": []}})
        run.register(state={{"a": 1}})
        run.checkpoint(1, force=True)
        """
    )
    assert (s3.steps(), s3.head().writer) == ([1], None)
    assert list(read_log(s3.url))[-1].status == "finished"


@pytest.mark.parametrize("ending", ["/manifest.json", ".jsonl", "/config.yaml", "/model.pkl"])
def test_a_plain_write_that_the_store_refuses_as_a_conflict_is_made_again(s3, ending, reports):
    refused = []

    def refuse_once(request):
        if request.kind == "upload" and request.key.endswith(ending) and not refused:
            refused.append(request.key)
            return 409, b"<Error><Code>OperationAborted</Code></Error>"
        return None

    s3.before = refuse_once
    train([2, 1], dir="run", mirror=s3.url)
    assert refused
    assert s3.all_keys() == s3.named_keys()
    assert restore(s3.url, model=(model := Model())).step == model.weights == 2
    reports()


def test_a_config_that_the_script_has_written_takes_no_secret_along(s3):
    run, _ = quiet_run(dir="run", mirror=s3.url, monitor=None, params={"api_key": "dummy-abcdef-123"})
    with run:
        (run.dir / "config.yaml").write_text(f"api_key: {run.params['api_key']}")
    assert not [key for key in s3.all_keys() if b"dummy-abcdef" in s3.bucket().read(key)[0]]
