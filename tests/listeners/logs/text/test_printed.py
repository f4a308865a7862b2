"""What scripts print, as a log."""

import csv
import itertools
import json
import math
import random
from pathlib import Path

import pytest

from resultbus.listeners import LogError, read_log
from resultbus.listeners.logs.base import MAX_LINE, Request
from resultbus.listeners.logs.reading import Log
from resultbus.listeners.logs.text import printed
from resultbus.listeners.logs.text.reader import StreamReader
from resultbus.policies import replay
from support import readers
from support.cli import resultbus
from support.logs import append, poller, series, shared, write


def points(text, key, **options):
    Path("out.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    log = Log("out.txt", Request([key], only=True, **options))
    return readers.from_events(log.read()).series.get(key, [])


def two(line):
    return line.format(1, 0.5) + "\n" + line.format(2, 0.25) + "\n"


FORMS = [
    ("epoch {} val_loss: {}", "val_loss"),
    ("Epoch {}/10 - val loss {} - acc 0.9", "val loss"),
    ("epoch={}, val_loss={}", "val_loss"),
    ("step {}: train loss 9.5, val loss {}", "val loss"),
    ("step:{}/5100 val_loss:{} train_time:12ms step_avg:nanms", "val_loss"),
    ("Epoch [{}/10], Val Loss: {}, best val loss: 0.1", "val_loss"),
    ("2026-01-02 03:04:05,678 INFO trainer.py:12 iter {} finished val loss is {}.", "val loss"),
    (
        '[2026-01-02 03:04:05][valid][INFO] - {{"epoch": 7, "valid_loss": "{1}", "valid_num_updates": "{0}"}}',
        "valid_loss",
    ),
    ("12:00:01 {{'global_step': {}, 'eval_loss': np.float32({}), 'eval_steps_per_second': 9.5}}", "eval_loss"),
    ('log {{"step": {}, "train": {{"loss": 3.5}}, "val": {{"loss": {}}}}}', "val/loss"),
    ("\x1b[1;32mEpoch {}\x1b[0m loss=\x1b[31mtensor({}, grad_fn=<Mean>)\x1b[0m", "loss"),
    ("| Eval  9 at step   {} | time: 2.60s | valid loss  {} | valid ppl  83.5", "valid loss"),
    ("[{}]\tvalidation_0-logloss:9.5\tvalidation_1-logloss:{}", "validation_1-logloss"),
    ("[{}]\ttraining's l2: 9.5\tvalid_1's l2: {}", "valid_1's l2"),
    ("Epoch {}/2\n----\ntrain Loss: 3.5 Acc: 0.1\nval Loss: {} Acc: 0.2\n", "val loss"),
    ("Epoch {}\nTrain: loss=3.5\nVal: loss={}", "val loss"),
    ("Train Epoch: {} [0/600 (0%)]\tLoss: 2.3\n\nTest set: Average loss: {}, Accuracy: 9/10 (90%)", "Average loss"),
    ("val_loss = {1}", "val_loss"),
    ("\rTrain: 100%|#| 9/9 [00:01<00:00, 9.5it/s, lr=0.1]epoch {} val_loss {}", "val_loss"),
    ("Validation loss after epoch {}: {}", "validation loss"),
    ("Epoch(val) [{}][3/3]  AP: {}  AP .5: 0.9  AP (M): 0.8", "AP"),
    ("Epoch[{}] mAP@0.5: 0.9, mAP@0.5:0.95: {}", "mAP@0.5:0.95"),
    ('stats: {{"epoch": "{}/9", "loss": {}, "mode": "val_epoch"}}', "val loss"),
    ("Iter(train) [{}/5000] lr: 0.1\nIter(val) [7/7] mIoU: {}", "mIoU"),
    ("Epoch {0}\nTest: [0/8] acc 0.9 (0.9)\nTest: [7/8] acc 0.1 ({1})\nEpoch {0} is over", "test acc"),
    ("epoch {0} val_loss {1}\nSaving, val_loss: {1}", "val_loss"),
    ("12:00:01 - Epoch  Train Loss  Test Loss\n12:00:02 - {}  9.5  {}", "test loss"),
    ("Loading\n| epoch | lr | AP |\n|:--|--|--:|\n| {} | 0.1 | {} |", "AP"),
    (
        "Epoch  a\n\r 0%| | 0/9\r {}/9  9.5: 100%|#| 9/9\n Class  P  mAP): 100%|#| 2/2\n all  0.1  {}\nDone",
        "mAP",
    ),
    ("100% 3/3 [00:08<00:00,  3.86it/s]epoch {} mrr {}", "mrr"),
    ("warmup steps 7, every 3 epochs, loss {1}", "loss"),
]


@pytest.mark.parametrize(("line", "key"), FORMS)
def test_the_usual_forms(line, key):
    assert points(two(line), key) == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize(
    "mention",
    [
        "Namespace(epoch=7, val_loss=9.5)",
        "config: lr=0.1 epoch=7 val_loss=9.5",
        "{'a': None, 'b': True, 'c': False, 'd': None, 'step': 7, 'val_loss': 9.5}",
        "python train.py --epoch 7 --val_loss 9.5",
        "    val_loss = 0.0",
        "    - val_loss : 9",
        "val_loss = 9  # so far",
        "# step 7 had val_loss 9.5",
        "print(f'step 7 val_loss: 9.5')",
        "if val_loss < 9.5:",
        "early stopping on val_loss 5 epochs",
        "monitor: val_loss, patience: 5",
        "best val_loss: 9.5",
        "val_loss 5 9.5",
        "Best model at epoch 1 with val_loss 9.5",
        "val_loss improved from 9.5 to 8.5",
        "Early stopping, best iteration is:\n[1]\tval_loss: 9.5",
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_mention_is_no_value(mention, place):
    lines = ["epoch 1 val_loss 0.5", "epoch 2 val_loss 0.25"]
    lines.insert(place, mention)
    assert points("\n".join(lines), "val_loss") == [(1, 0.5), (2, 0.25)]


def test_a_number_in_the_preamble_of_a_log_with_steps_is_no_value():
    assert points("This reaches a val loss of 0.01.\n" + two("step {} val loss {}"), "val loss") == [
        (1, 0.5),
        (2, 0.25),
    ]


@pytest.mark.parametrize("config", ['{"lr": 0.1}', '{\n  "betas": [1, 2]\n}', "model, size\nresnet, 50", "Loading\n5"])
def test_what_only_begins_like_json_or_a_table(config):
    assert points(f"{config}\n" + two("epoch {} loss {}"), "loss") == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("epoch 1 step 10 loss 1.5\nepoch 2 step 20 loss 1.5", [10, 20]),
        ("epoch 1 step 5 loss 1.5\nepoch 1 step 10 loss 1.5\nepoch 2 step 5 loss 1.5", [5, 10, 15]),
        ("epoch 1 step 10 loss 1.5\nepoch 2 step 10 loss 1.5", [10, 20]),
        ("epoch 1 iter 40/47 loss 1.5\nepoch 2 iter 10/47 loss 1.5", [40, 57]),
        ("epoch 0 iter 0/18 loss 1.5\nepoch 1 iter 0/18 loss 1.5", [0, 18]),
        ("iter 10 lr 0.1\nloss 1.5\niter 30 lr 0.1\nsaved epoch 1\nloss 1.5", [10, 30]),
        ("iter 10 a 0.1\niter 20 a 0.2\niter 30 a 0.1\nloss 1.5\niter 40 a 0.1\niter 50 a 0.1\nloss 1.5", [30, 50]),
        ("epochs: 10\nloss 1.5\nloss 1.5", [1, 2]),
        ("{'loss': 1.5, 'epoch': 0.5}\n{'loss': 1.5, 'epoch': 1.0}\n{'loss': 1.5, 'epoch': 1.5}", [1, 2, 3]),
        ("{'loss': 1.5, 'epoch': 0}\n{'loss': 1.5, 'epoch': 0.5}\n{'loss': 1.5, 'epoch': 1}", [0, 1, 2]),
        ("round 5 loss 1.5\nround 10 loss 1.5\nround 20 loss 1.5", [5, 10, 20]),
        ("seed: 7\nt: 30\nloss 1.5\nt: 70\nloss 1.5\nt: 90\nloss 1.5", [30, 70, 90]),
        ("correct 7 loss 1.5\ncorrect 9 loss 1.5\ncorrect 8 loss 1.5", [1, 2, 3]),
        ("It reaches a loss of 0.1\nloss 1.5\nloss 2.5", [1, 2]),
        ("round 5 loss 1.5\nround 7 loss 2.5\nround 9 loss 3.5\nsaved epoch 1\nround 12 loss 4.5", [5, 7, 9, 12]),
        ("E  #  loss\n0  0  1.5\n1  200  1.5\nsaved\n3  400  1.5", [0, 200, 400]),
        (
            "".join(f"epoch {e} step {s} loss 1.5\n" for e in (1, 2, 3, 2) for s in (5, 9)),
            [5, 9, 14, 18, 23, 27, 14, 18],
        ),
        ("".join(f"{{'loss': 1.5, 'epoch': {e}}}\n" for e in (0.5, 1.0, 1.5, 1.0, 1.5)), [1, 2, 3, 2, 3]),
        ("loss 1.5\nEpoch 1 finished\nloss 2.5\nEpoch 2 finished\nloss 3.5", [1, 2, 3]),
        ("step 1e+06 loss 1.5\nstep 2,000,000 loss 1.5", [10**6, 2 * 10**6]),
    ],
)
def test_the_step(text, steps):
    assert [step for step, _ in points(text, "loss")] == steps


def test_another_step_can_be_chosen():
    text = "epoch 3 step 10 s:7 loss 1.5\nepoch 4 step 20 s:8 loss 2.5\n"
    steps = {name: [step for step, _ in points(text, "loss", step_column=name)] for name in ("epoch", "s", "row")}
    assert steps == {"epoch": [3, 4], "s": [7, 8], "row": [1, 2]}
    with pytest.raises(LogError, match="step column 'tokens'"):
        points(text, "loss", step_column="tokens")


def test_of_a_progress_bar_only_the_last_drawing_at_a_step_counts_and_only_once_it_is_the_last():
    poll = poller(write("out.txt", "Epoch 1/2\n\r1/2 - loss: 9.5\b\b\b\r2/2 - loss: 0.5\nEpoch 2/2\n"), "loss")
    assert poll() == {"loss": [(1, 0.5)]}
    append("out.txt", "\r1/2 - loss: 9.5\r")
    assert poll() == {}
    append("out.txt", "2/2 - loss: 0.25\r\n")
    assert poll() == {"loss": [(2, 0.25)]}
    # Lightning's bar shows the previous epoch's value until the next validation is over.
    bar = "\rEpoch {}: 100%|██| 2/2 [00:00<00:00, 9.5it/s, loss={}]"
    append("out.txt", bar.format(3, 0.25) + "\n\rValidation: 0/1\x1b[A")
    assert poll() == {}
    append("out.txt", bar.format(3, 0.125) + bar.format(4, 0.125) + "\r")
    append("out.txt", "more")
    assert poll() == {"loss": [(3, 0.125)]}
    assert points("\rloss 9.5\rloss 0.5\n\rloss 8.5\rloss 0.25\n", "loss") == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize(
    "end_of_first_epoch", ["", " val_loss: 0.75", "\nValidation ━━ 2/4"], ids=["late", "in time", "late, two bars"]
)
def test_a_first_value_belongs_to_its_epoch_whenever_richs_timer_draws_it(end_of_first_epoch):
    drawings = [
        "Epoch 0/1 ━━ 0/4",
        "Epoch 0/1 ━━ 4/4" + end_of_first_epoch,
        "Epoch 1/1 ━━ 0/4 val_loss: 0.75",
        "Epoch 1/1 ━━ 0/4 val_loss: 0.75",
        "Epoch 1/1 ━━ 4/4 val_loss: 0.5",
    ]
    text = "\x1b[?25l" + "\r\x1b[2K".join(drawings) + "\n\x1b[?25h"
    assert points(text, "val_loss") == [(0, 0.75), (1, 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            two("epoch {} loss 9.5 loss {}"),
            "'loss#2' for line 1, 'epoch 1 loss 9.5 loss 0.5'; or say which is meant",
        ),
        (two("Epoch {}\n[train] loss 9.5\n[val] loss {}"), "'val loss' for line 3, '[val] loss 0.5'"),
        (
            "step 5 loss 0.5\nepoch 1 loss 0.4\n",
            "'loss with step' for line 1, 'step 5 loss 0.5'; 'loss with epoch' for",
        ),
        ("step 1 loss 1,234\nstep 2 loss 0,4\n", "line 2: 'loss' is 0,4; print it with a decimal point"),
        ("".join(f"n {n} loss 0.{n}5\n" for n in [1, 2, 3, 4, 5, 2]), "'n' was taken for the step of 'loss', but goes"),
        ("Loading the data\nDone\n", "no line has a name followed by a number"),
    ],
    ids=lambda value: value[:25],
)
def test_what_is_ambiguous_or_no_log_is_refused(text, message):
    with pytest.raises(LogError) as error:
        points(text, "loss")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        ("step {0} acc 9.{0}\ncur metric, acc {1}", ["acc without cur", "acc with cur"]),
        ("Epoch {0}\nTest: acc 9.{0}\nTest (EMA): acc {1}", ["test acc without ema", "test acc with ema"]),
        ("epoch {0} acc 9.{0} lr 0.1\nepoch {0} acc {1} f1 0.1", ["acc with lr", "acc with f1"]),
        ("epoch {0} acc 9.{0}\nepoch {0} acc {1} smoothed", ["acc without smoothed", "acc with smoothed"]),
        ("epoch {0} acc 9.{0} acc {1}", ["acc#1", "acc#2"]),
        ("Epoch {0}\nacc 9.{0}\nValidating\nacc {1}", ["acc#1", "acc#2"]),
    ],
)
def test_a_name_that_fits_two_series_is_refused_with_the_keys_that_pick_them(lines, keys):
    text = "".join(lines.format(step, step / 8) + "\n" for step in (1, 2, 3))
    with pytest.raises(LogError) as error:
        points(text, "acc")
    assert all(repr(key) in str(error.value) for key in keys)
    assert [points(text, key) for key in keys] == [[(1, 9.1), (2, 9.2), (3, 9.3)], [(1, 0.125), (2, 0.25), (3, 0.375)]]


def test_without_a_monitor_the_second_series_of_a_name_has_the_key_that_picks_it():
    found = series(write("out.txt", two("step {0} acc 9.{0}\ncur metric, acc {1}")))
    assert found == {"acc": [(1, 9.1), (2, 9.2)], "acc with cur": [(1, 0.5), (2, 0.25)]}


@pytest.mark.parametrize("line", ["step {} | loss {} | {}", "{2}: step {0} | loss {1}"])
def test_free_text_in_each_line_makes_no_new_series_but_a_split_among_it_does(line):
    words = ["".join(letters) for letters in itertools.product("xyz", repeat=3)]
    text = "".join(line.format(step, step / 4, word) + "\n" for step, word in enumerate(words))
    assert points(text, "loss") == [(step, step / 4) for step in range(27)]
    with pytest.raises(LogError, match="'val loss' for line 28"):
        points(text + "val: step 27 | loss 9.5\nval: step 28 | loss 8.5", "loss")


def test_a_remark_or_a_closing_score_is_no_second_series(reports):
    text = "epoch 1 acc 0.5 (new best)\nepoch 2 acc 0.4 patience 1/5\nepoch 3 acc 0.6 lr 0.1\nReloaded: acc 0.9\n"
    assert points(text, "acc") == [(1, 0.5), (2, 0.4), (3, 0.6)]
    assert "the 'acc' in line 4 is left out" in reports()[0]


def test_in_a_live_job_no_value_counts_once_a_second_series_has_turned_up():
    stream = StreamReader(Request(["acc"]))
    take, heard = stream.add_stream(), []
    take(b"step 1 acc 0.5\nstep 2 acc 0.6\nEMA: acc 0.1\n")
    heard += stream.poll(final=False)
    take(b"step 3 acc 0.1\nstep 4 acc 0.1\nstep 5 acc 0.1\n")
    with pytest.raises(LogError, match="'acc with ema' for line 3"):
        heard += stream.poll(final=False)
    assert readers.from_events(heard).series == {"acc": [(1, 0.5), (2, 0.6)]}


@pytest.mark.parametrize(
    ("line", "key", "plainer"),
    [
        ("step {} loss 9.5 acc {}", "acc", "acc with step"),
        ("Epoch: [1][{}/500] acc {} lr 0.1", "acc", "acc with epoch"),
        ("Train Epoch: {} Loss: {}", "loss", "train Loss"),
        ("step {} loss 9.5 acc {}", "acc with step", None),
        ("Train Epoch: {} Loss: {}", "train loss", None),
        ("epoch {} loss 9.5 acc {}", "acc", None),
        ("step {} mAP {}", "mAP", None),
        ("step {} val_loss 9.5 acc {}", "acc", None),
        ("[val] step {} loss {}", "loss", None),
    ],
)
def test_a_bare_name_in_training_s_lines_is_noted_with_a_key_that_reads_the_same(line, key, plainer):
    request = Request([key])
    found = readers.from_events(Log(write("out.txt", two(line)), request).read()).series[key]
    assert (request.of_training[key], points(two(line), plainer or key)) == (plainer, found)


def test_of_a_fraction_with_its_percentage_the_count_is_the_value():
    line = "Train Epoch: {0} [640/60000 (1%)] Loss: 2.5\nTest set: Average loss: {1}, Accuracy: 989{0}/10000 (99%)"
    assert points(two(line), "accuracy") == [(1, 9891), (2, 9892)]


@pytest.mark.parametrize("form", ["epoch,phase,acc\n{},{},{}", '{{"epoch": {}, "phase": "{}", "acc": {}}}'])
def test_rows_and_records_of_two_splits_are_two_series_as_printed_lines_are(form):
    header, _, row = form.rpartition("\n")
    rows = [row.format(epoch, *pair) for epoch in (1, 2) for pair in (("train", 9.5), ("val", epoch / 4))]
    text = "\n".join([header, *rows, ""]).lstrip()
    with pytest.raises(LogError, match="Monitor 'train acc' or 'val acc'"):
        points(text, "acc", skips_bad_lines=True)
    assert points(text, "val/acc") == [(1, 0.25), (2, 0.5)]
    assert series("out.txt") == {"acc": [(1, 9.5), (2, 9.5)], "val acc": [(1, 0.25), (2, 0.5)]}
    request = Request(["acc"])
    list(Log(write("begun.txt", text.partition("val")[0].rpartition("\n")[0]), request).read())
    assert request.of_training == {"acc": "train acc"}


@pytest.mark.parametrize("form", ["epoch,phase,acc\n{},{},{}", '{{"epoch": {}, "phase": "{}", "acc": {}}}'])
def test_evaluations_that_keep_sharing_a_step_are_refused_but_not_one_that_a_resume_repeats(form):
    header, _, row = form.rpartition("\n")

    def log(*epochs):
        pairs = [((epoch, "train", 9.5), (epoch, "val", number / 8)) for number, epoch in enumerate(epochs, 1)]
        return "\n".join([header, *(row.format(*cells) for pair in pairs for cells in pair), ""]).lstrip()

    with pytest.raises(LogError, match="evaluated more than once at step 2, with training in between"):
        points(log(1, 1, 2, 2), "val acc", skips_bad_lines=True)
    assert points(log(1, 1, 2, 2), "val acc", step_column="row") == [(2, 0.125), (4, 0.25), (6, 0.375), (8, 0.5)]
    assert points(log(1, 1, 2, 2), "val acc", step_column="epoch")[-1] == (2, 0.5)
    assert points(log(1, 1, 2, 3, 4, 4), "val acc")[-1] == (4, 0.75)


def test_the_lines_of_an_earlier_job_are_no_series_beside_those_of_the_next():
    log = Log(write("out.txt", two("old: step {} acc {}") + "Reloaded: acc 0.9\n"), Request(["acc"]))
    log.skip_existing()
    append("out.txt", two("step {} acc {}"))
    assert readers.from_events(log.poll()).series == {"acc": [(1, 0.5), (2, 0.25)]}


def test_a_pattern_makes_one_series_of_all_lines_that_it_matches():
    text = "step 1 acc 0.5\nstep 2 lr 0.1\nEMA: acc 0.25\n"
    assert series(write("out.txt", text), pattern=r"acc (?P<acc>\S+)") == {"acc": [(1, 0.5), (2, 0.25)]}


def test_a_line_that_is_too_long_is_left_out(reports):
    stream = StreamReader(Request(["loss"]))
    take = stream.add_stream()
    for piece in (b"step 1 loss 0.5\n", b"a" * MAX_LINE, b" loss 9.5", b" loss 8.5\n\xff\nstep 2 loss 0.25\n"):
        take(piece)
    assert readers.from_events(stream.poll(final=True)).series == {"loss": [(1, 0.5), (2, 0.25)]}
    assert "line 2 is longer than 10,000,000 characters" in reports()[0]


def test_a_row_may_have_empty_cells_and_thousands_separators():
    text = "Fitting\n epoch   cp      loss     dur\n     1    +   9,500.0     0.1\n     2           0.25     0.1\n"
    assert points(text, "loss") == points("step 1 loss 9,500.0\nstep 2 loss 0.25", "loss") == [(1, 9500), (2, 0.25)]


def test_a_missing_key_is_refused_with_the_line_that_comes_near():
    write("out.txt", two("step {} lr 0.1 val loss -> {}"))
    error = resultbus("replay", "out.txt", "--monitor", "val_loss", "--mode", "min", status=2).err
    assert "in the line 'step 1 lr 0.1 val loss -> 0.5'; --pattern" in " ".join(error.split())


def test_a_pattern_says_which_numbers_are_meant():
    write("out.txt", two("Epoch {}\n9.5 -> {} (ok)"))
    expected = [(1, 0.5), (2, 0.25)]
    assert series("out.txt", pattern=r"-> (?P<loss>\S+)") == {"loss": expected}
    assert series(write("a.txt", two("{}|{}")), pattern=r"(?P<step>\d)\|(?P<a>.*)") == {"a": expected}
    assert replay("out.txt", pattern=r"-> (?P<value>\S+)", monitor={"metric": "a/b", "mode": "min"}).best == (2, 0.25)
    assert "--pattern: needs named groups" in resultbus("replay", "out.txt", "--pattern", "(.*)", status=2).err
    assert "no line that the pattern" in resultbus("replay", "out.txt", "--pattern", "(?P<a>zz)", status=2).err


def test_every_command_says_which_lines_and_which_step_it_used():
    for run in range(5):
        write(f"{run}.log", "".join(f"Epoch {n}/9\nval loss {run + 1 / n:.3f}\n" for n in range(1, 10)))
    policy = ["--monitor", "val loss", "--mode", "min"]
    for words in (
        ["replay", "0.log"],
        ["replay", "0.log", *policy],
        ["replay", "0.log", "--workers", 1, *policy],
        ["report", "0.log"],
        ["export", "0.log", "--to", "csv", "-o", "table.csv"],
        ["tune", *(f"{run}.log" for run in range(5)), *policy],
    ):
        out = resultbus(*words).out
        assert ("9 lines between 2 and 18" in out, "'Epoch' on an earlier line" in out) == (True, True), words
    found = json.loads(resultbus("replay", "0.log", *policy, "--json").out)["read_from"]["val loss"]
    assert (found["example"], found["values"]) == ("val loss 1.000", 9)


def test_a_lines_date_is_its_time_and_nan_is_a_value():
    first, second = read_log(
        write("out.txt", "2026-01-02 03:04:05 step 1 loss 0.5\n2026-01-02 03:04:35 step 2 loss nan")
    )
    assert (second.time - first.time, math.isnan(second.metrics["loss"])) == (30, True)


def test_generated_text_cannot_fill_the_memory_with_names(reports, monkeypatch):
    monkeypatch.setattr(printed, "_MOST_NAMES", 100)
    text = "".join(f"step {n} word{n}: 0.5 loss 0.5\n" for n in range(300))
    found = series(write("out.txt", text))
    assert (len(found), len(found["loss"]), "more than 100 names" in reports()[0]) == (100, 300, True)


NOISE = ["", "Saving to /tmp/a-1.pt", "  warnings.warn(", "\x1b[33mslow\x1b[0m", "größe 5 MB", "=" * 30, "lr: 0.001"]


@pytest.mark.parametrize("seed", range(60))
def test_any_mixture_reads_the_same_whole_in_pieces_and_as_a_stream(seed):
    rng = random.Random(seed)
    line, key = rng.choice([form for form in FORMS if "{}" in form[0]])
    expected = [(step, round(rng.random(), 4) + 0.5**15) for step in sorted(rng.sample(range(1, 999), 8))]
    lines = [each for point in expected for each in (*rng.sample(NOISE, 2), line.format(*point))]
    text = "\n".join([*lines, ""]).replace("\n", rng.choice(["\n", "\r\n", "\r\r\n"]))
    data = text.encode().replace(b"MB", b"\xff\0")
    assert points(data, key) == points(text.encode("utf-16"), key) == expected

    poll, stream = poller(write("growing.txt", ""), key), StreamReader(Request([key]))
    take, followed, at = stream.add_stream(), [], 0
    while piece := data[at : (at := at + rng.randint(1, 90))]:
        append("growing.txt", piece)
        take(piece)
        followed += poll().get(key, [])
    take(b"")
    assert followed == readers.from_events(stream.poll(final=False)).series[key] == expected


@pytest.mark.parametrize("seed", range(30))
def test_any_text_gives_events_or_a_log_error(seed, reports):
    rng = random.Random(seed)
    pieces = [*" \n\r\b\t:=,./[(#'-", "loss", "val", "epoch", "step", "best", "1", "0.5", "1e999", "nan", "\x1b[", "%|"]
    for _ in range(30):
        try:
            found = points("step 0 lr 0.5\nstep 1 lr 0.5 loss 0.5\n" + "".join(rng.choices(pieces, k=200)), "loss")
        except LogError as error:
            assert "'loss'" in str(error)  # noqa: PT017 - both outcomes are right
        else:
            assert found[0] == (1, 0.5)
    reports()


PICKED = {"test Acc@1": "test Acc@1 with ema", "top1_acc": "val top1_acc", "acc": "acc with cur"}


@pytest.mark.parametrize("name", ["printed-logs", "faults/printed"])
def test_public_logs_give_the_answers_in_their_index(reports, name):
    folder = shared(name)
    for row in csv.DictReader((folder / "index.tsv").read_text().splitlines(), delimiter="\t"):
        key = PICKED.get(row["monitor"], row["monitor"])
        if key != row["monitor"]:
            with pytest.raises(LogError, match=repr(key)):
                replay(folder / row["log"], monitor={"metric": row["monitor"], "mode": row["mode"]})
        policy = ["--monitor", key, "--mode", row["mode"], "--patience", 5]
        found = json.loads(resultbus("replay", folder / row["log"], *policy, "--json").out)
        found["stop_step_at_patience_5"] = found["stop_step"]
        for column in ("evaluations", "best_step", "best_value", "stop_step_at_patience_5"):
            assert found[column] == (float(row[column]) if row[column] else None), (row["log"], column)
    reports()
