import shutil
import struct
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import tensorboardX
from tensorboard.compat.proto import event_pb2
from tensorboard.summary import Writer
from tensorboard.util import tensor_util
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import LogError, attach, read_log
from resultbus.listeners.logs import tensorboard as event_file
from resultbus.policies import replay
from resultbus.trackers import TensorBoardTracker
from support import LOSS, contents, heard_on, log_points, points, readers
from support.logs import append, poller, series, write
from support.servers import running_tensorboard

pytestmark = [pytest.mark.heavy, pytest.mark.disk]

STEPS = [-3, 0, 1, 127, 128, 20_000, 2**40, 2**63 - 1]


def written(steps, folder="logs", tag="loss"):
    """The bytes of an event file with each step as its value."""
    with SummaryWriter(folder) as writer:
        for step in steps:
            writer.add_scalar(tag, step, step)
    return max(Path(folder).glob("*tfevents*"), key=lambda path: path.stat().st_mtime_ns)


def framed(data, length=None):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    header = struct.pack("<Q", length or len(data))
    return header + checksum(header) + data + checksum(data)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (SummaryWriter, {}),
        (SummaryWriter, {"new_style": True}),
        (SummaryWriter, {"new_style": True, "double_precision": True}),
        (tensorboardX.SummaryWriter, {}),
        (Writer, {}),
    ],
)
def test_each_real_writer_and_encoding(make, options):
    writer = make("logs")
    for index, step in enumerate(STEPS):
        time = {"wall_time" if make is Writer else "walltime": 1e9 + index}
        writer.add_scalar("val/loss", index / 4, step, **time, **options)
    writer.close()
    before = contents("logs")
    (file,) = before
    for source in ("logs", file, shutil.copy(file, "named.csv")):
        assert [(event.step, event.metrics, event.time) for event in read_log(source)] == [
            (step, {"val/loss": index / 4}, 1e9 + index) for index, step in enumerate(STEPS)
        ]
    assert contents("logs") == before


def test_a_tensor_as_tensorflow_packs_it_with_its_metadata_only_once():
    records = b""
    for step in (1, 2):
        event = event_pb2.Event(wall_time=1e9, step=step)
        tensor = tensor_util.make_tensor_proto(np.float32(0))
        tensor.ClearField("float_val")
        tensor.tensor_content = np.float32(step).tobytes()
        value = event.summary.value.add(tag="loss", tensor=tensor)
        value.metadata.plugin_data.plugin_name = "scalars" if step == 1 else ""
        records += framed(event.SerializeToString())
    Path("log").write_bytes(records)
    assert series("log") == points([1, 2])


def test_nothing_is_sampled_and_other_kinds_of_summary_are_passed_over(monkeypatch):
    monkeypatch.setattr(event_file, "LARGEST_READ_BYTES", 500_000)
    with TensorBoardTracker("logs") as tracker:
        tracker.log_params({"lr": 0.5})
        log_points(tracker, range(1, 12_001))
    with SummaryWriter("logs") as writer:
        for size in (1, 400_000, 600_000):
            writer.add_text("notes", "x" * size)
            writer.add_scalar("after", size, size)
        writer.add_histogram("weights", np.arange(9))
    stored = readers.from_events(read_log("logs"))
    assert stored.series == points(range(1, 12_001)) | {"after": [(size, size) for size in (1, 400_000, 600_000)]}
    assert stored.params == {"lr": "0.5"}


def test_sub_runs_are_prefixes_and_a_key_may_leave_out_the_only_one_that_has_it():
    written([1], "logs/today/train")
    written([2], "logs/today/val")
    assert series("logs") == {"today/train/loss": [(1, 1)], "today/val/loss": [(2, 2)]}
    assert replay("logs", monitor={"metric": "val/loss", "mode": "min"}).best == (2, 2)
    with pytest.raises(LogError, match="'loss' could be 'today/train/loss' or 'today/val/loss'"):
        replay("logs", monitor=LOSS)
    written([3], "logs")
    assert replay("logs", monitor=LOSS).best == (3, 3)


def test_a_follower_hears_an_older_file_that_grows_after_a_newer_one_began():
    poll = poller("logs")
    with SummaryWriter("logs") as first, SummaryWriter("logs") as second:
        for step, writer in enumerate([first, second, first], 1):
            writer.add_scalar("loss", step, step)
            writer.flush()
            assert poll() == points([step])


def test_a_torn_tail_is_waited_for_and_a_file_that_is_written_anew_is_read_anew():
    data, poll, steps = written([1, 2, 3]).read_bytes(), poller("growing"), []
    for byte in data:
        append("growing", bytes([byte]))
        steps += poll().get("loss", [])
    assert steps == points([1, 2, 3])["loss"]
    Path("growing").write_bytes(written([1, 2, 3, 4], "other").read_bytes()[:-1])
    assert poll() == series("growing") == points([1, 2, 3])


def test_a_wrong_checksum_costs_its_record_or_the_rest_of_its_file_and_is_reported(reports):
    path = written([1, 2, 3])
    data = path.read_bytes()
    value = data.index(struct.pack("<f", 2), -100)
    path.write_bytes(data[:value] + struct.pack("<f", -9) + data[value + 4 :])
    assert series("logs") == points([1, 3])
    path.write_bytes(data[: value + 8] + b"\xff" + data[value + 9 :])
    assert series("logs") == points([1, 2])
    assert [report.rpartition("; ")[2] for report in reports()] == [
        "that record is skipped",
        "the rest of the file cannot be read",
    ]


def test_a_record_beyond_the_limit_is_refused():
    append(written([1]), framed(b"", length=2**60))
    with pytest.raises(LogError, match="is larger than 2,147,483,648 bytes"):
        series("logs")


def test_omitted_steps_are_numbered_as_they_are_live_and_a_real_step_0_is_not():
    with SummaryWriter("logs") as writer:
        heard = heard_on(attach(writer))
        for index in range(3):
            writer.add_scalar("omitted", index)
            writer.add_scalar("by_epoch", index, index // 2)
        writer.add_scalar("once", 5, 0)
    live = {
        key: [(step, logged[key]) for step, logged in heard if key in logged] for key in ("omitted", "by_epoch", "once")
    }
    assert series("logs") == live
    assert live["omitted"] == [(1, 0), (2, 1), (3, 2)]


def test_the_csv_that_tensorboards_download_button_gives():
    written([0, 5, 10])
    with running_tensorboard("logs", "false") as ask:
        write("download", ask("/data/plugin/scalars/scalars?run=.&tag=loss&format=csv", parse=bytes.decode))
    assert series("download") == {"Value": points([0, 5, 10])["loss"]}
    assert [event.time for event in read_log("download")] == [event.time for event in read_log("logs")]
