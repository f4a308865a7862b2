"""The global random generators, which are saved unasked."""

import json
import pickle
import random
import shutil
from functools import partial
from pathlib import Path

import pytest

from resultbus.trackers import ConfigError, ResultbusWarning
from resultbus.training import CheckpointError, restore, start
from support import LOSS, Model, change_a_byte, read_journal, run_python

FILE = "resultbus.generators.pkl"
EVERY_STEP = {"save": {"type": "every", "frequency": 1}}


def begin(folder="run", **config):
    random.seed(0)
    return start({"dir": folder, "resume": True, "trackers": [], "checkpoints": EVERY_STEP} | config)


# Each script returns what its set-up has drawn, and what its steps have.


def with_run_steps(run, last):
    run.register(model=Model())
    assert run.resumed_step <= last
    split = random.random()
    return split, [random.random() for _ in run.steps(last)]


def with_steps_made_early(run, last):
    steps = run.steps(last)
    run.register(model=Model())
    split = random.random()
    return split, [random.random() for _ in steps]


def with_a_range(run, last):
    run.register(model=Model())
    split, drawn = random.random(), []
    for step in range(run.resumed_step + 1, last + 1):
        drawn.append(random.random())
        run.end_step(step)
    return split, drawn


def with_reads_before_and_inside(run, last):
    run.register(model=Model())
    if run.resumed_step:
        print("going on after", run.resumed_step)
    split, drawn = random.random(), []
    for step in range(run.resumed_step + 1, last + 1):
        drawn.append(random.random())
        print("steps of this job:", step - run.resumed_step)
        run.end_step(step)
    return split, drawn


def with_a_baseline(run, last):
    run.register(model=Model())
    run.log_metrics({"loss": 1}, 0)
    run.end_step(0)
    split, drawn = random.random(), []
    for step in range(run.resumed_step + 1, last + 1):
        drawn.append(random.random())
        run.end_step(step)
    return split, drawn


def with_a_counter(run, last):
    counter, drawn = {"step": 0}, []
    run.register(counter=counter)
    print(run.resumed_step)
    split = random.random()
    run.register(model=Model())
    while counter["step"] < last:
        counter["step"] += 1
        drawn.append(random.random())
        run.end_step(counter["step"])
    return split, drawn


def with_two_calls(run, last):
    run.register(model=Model())
    split, drawn = random.random(), []
    for step in range(run.resumed_step + 1, last + 1):
        drawn.append(random.random())
        run.checkpoint(step)
        run.should_stop(step)
    return split, drawn


def evaluating_first(run, last):
    run.register(model=Model())
    split, drawn = random.random(), []
    for step in range(run.resumed_step, last + 1):
        run.log_metrics({"loss": random.random()}, step)
        if run.end_step(step) or step == last:
            break
        drawn.append(random.random())
    return split, drawn


def job(script, last, folder="run", **config):
    with begin(folder, **config) as run:
        return script(run, last)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        with_run_steps,
        with_steps_made_early,
        with_a_range,
        with_reads_before_and_inside,
        with_a_baseline,
        with_a_counter,
        with_two_calls,
        evaluating_first,
    ],
)
def test_each_job_has_the_same_set_up_and_together_they_draw_what_an_unbroken_run_does(script, background):
    checkpoints = EVERY_STEP | {"background": background}
    split, drawn = job(script, 7, "unbroken")
    jobs = [job(script, last, checkpoints=checkpoints) for last in (2, 4, 7)]
    assert jobs == [(split, drawn[:2]), (split, drawn[2:4]), (split, drawn[4:])]


def test_a_job_that_has_nothing_left_to_train_goes_on_with_the_numbers_after_the_loop():
    assert len({(job(with_run_steps, 3)[0], random.random()) for _ in range(2)}) == 1


def test_a_script_whose_loop_was_rewritten_keeps_its_set_up_and_repeats_one_step_at_most():
    split, early = job(with_run_steps, 5)
    same_split, late = job(with_a_range, 10)
    assert same_split == split
    assert not set(early) & set(late[1:])


def test_a_registered_global_generator_is_left_alone_then():
    def script(run, last):
        run.register(random=random)
        drawn = [random.random() for _ in run.steps(2)]
        for step in range(max(run.resumed_step, 2) + 1, last + 1):
            drawn.append(random.random())
            run.checkpoint(step)
        return drawn

    assert job(script, 4) + job(script, 7) == job(script, 7, "unbroken")


def test_only_a_job_that_resumes_its_own_run_loads_them():
    first_job = job(with_run_steps, 2)
    (source,) = Path("run/checkpoints").iterdir()
    assert job(with_run_steps, 2, "tuned", from_checkpoint=source) == first_job
    with begin("other") as run:
        with_run_steps(run, 2)
        random.seed(1)
        state = random.getstate()
        run.restore("last")
        restore("run", "last", model=Model())
        assert random.getstate() == state


def test_resume_items_does_not_keep_them_from_being_loaded_and_does_without_their_file():
    _, drawn = job(with_run_steps, 4, "unbroken")
    job(with_run_steps, 2)
    assert job(with_run_steps, 3, resume_items="model")[1] == drawn[2:3]
    Path("run/checkpoints/step-00000003", FILE).unlink()
    assert job(with_run_steps, 4, resume_items="model")[1][0] not in drawn


def test_damage_to_them_is_damage_to_the_checkpoint():
    job(with_run_steps, 2)
    change_a_byte(Path("run/checkpoints/step-00000002", FILE))
    with pytest.raises(CheckpointError, match="is damaged"):
        begin()


def as_of_an_older_release(checkpoint, *names):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["checksums"]
    for name in ("resultbus.generators", *names):
        (checkpoint / manifest["items"].pop(name)["path"]).unlink()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def test_a_checkpoint_without_them_resumes_in_silence():
    job(with_run_steps, 2)
    as_of_an_older_release(Path("run/checkpoints/step-00000002"))
    assert len(job(with_run_steps, 3)[1]) == 1


def test_no_job_skips_steps_for_an_empty_checkpoint():
    job(with_run_steps, 2)
    as_of_an_older_release(Path("run/checkpoints/step-00000002"), "model")
    events = list(read_journal("run"))
    with pytest.raises(CheckpointError, match=r"is empty: .* start afresh in another `dir`"):
        begin()
    assert list(read_journal("run")) == events


def test_no_user_can_name_them_or_is_shown_their_name():
    with begin() as run:
        with pytest.raises(ConfigError, match="cannot register"):
            run.register(**{"resultbus.generators": Model()})
        with_run_steps(run, 1)
    with pytest.raises(ConfigError, match="resume_items"):
        begin("tuned", from_checkpoint=run.checkpoints[0], resume_items="resultbus.generators")
    with pytest.raises(CheckpointError) as error:
        restore("run", "last", optimizer=Model())
    assert "generators" not in str(error.value)


@pytest.mark.parametrize(("items", "is_whole"), [(["model", "ema"], True), (["model"], False)])
def test_they_go_with_the_first_thing_that_slimming_takes(items, is_whole):
    checkpoints = EVERY_STEP | {"keep": [{"type": "best", "items": items}, "last"]}
    with begin(monitor=LOSS, checkpoints=checkpoints) as run:
        run.register(model=Model(), ema=Model())
        for step in run.steps(2):
            run.log_metrics({"loss": step})
    best = run.best_checkpoint.path
    is_slim = "dropped" in json.loads((best / "manifest.json").read_text())
    assert ((best / FILE).exists(), is_slim) == (is_whole, not is_whole)


def test_an_item_that_is_new_to_the_run_starts_afresh_but_the_model_never_does():
    with begin() as run:
        run.register(optimizer=Model())
        list(run.steps(2))
    with begin() as run:
        with pytest.warns(ResultbusWarning, match="ema: not in"):
            run.register(optimizer=Model(), ema=Model())
        with pytest.raises(CheckpointError, match=r"has no 'model'.* it has optimizer\."):
            run.register(model=Model())


@pytest.mark.heavy
def test_those_of_numpy_and_torch_are_saved_too_as_plain_data_and_only_if_imported():
    import numpy as np
    import torch

    def script(run, last):
        np.random.seed(0)
        torch.manual_seed(0)
        run.register(model=Model())
        # A normal draw leaves a second one in the state.
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(1).item()) for _ in run.steps(last)]

    assert job(script, 3) + job(script, 6) == job(script, 6, "unbroken")
    shutil.copy(Path("run/checkpoints/step-00000006", FILE), ".")
    assert list(pickle.loads(Path(FILE).read_bytes())["states"]) == ["random", "numpy", "torch", "torch_devices"]
    assert b"numpy." not in Path(FILE).read_bytes()
    run_python("""
        import sys
        from resultbus.training import start

        with start({"dir": "run", "resume": True, "trackers": [], "resume_items": "model"}) as run:
            run.register(model={})
            assert list(run.steps(7)) == [7]
        assert "torch" not in sys.modules
    """)


@pytest.mark.heavy
def test_a_loader_that_finds_its_position_shifts_neither_the_set_up_nor_the_steps():
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    def script(run, last, *, is_eager):
        torch.manual_seed(0)
        loader = StatefulDataLoader(range(20), shuffle=True)
        run.register(loader=loader)
        batches = iter(loader) if is_eager else (batch for _ in range(1) for batch in loader)
        split = torch.rand(1).item()
        return [(split, next(batches).item(), torch.rand(1).item()) for _ in run.steps(last)]

    for is_eager in (False, True):
        each = partial(script, is_eager=is_eager)
        assert job(each, 3, f"{is_eager}") + job(each, 6, f"{is_eager}") == job(each, 6, f"unbroken-{is_eager}")


@pytest.mark.heavy
def test_cuda_is_started_before_its_generators_are_set(monkeypatch):
    import torch

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "get_rng_state_all", lambda: [torch.tensor([n], dtype=torch.uint8) for n in (1, 2)])
        job(with_run_steps, 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: calls.append("init"))
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: calls.append([*map(int, states)]))
    job(with_run_steps, 2)
    assert calls == ["init", [1]]


@pytest.mark.heavy
def test_each_rank_gets_its_own_and_another_number_of_ranks_gets_new_numbers():
    from support.ranks import launch

    script = """
        import random

        for folder, last in JOBS:
            random.seed(0)
            torch.manual_seed(RANK)
            with start({"dir": folder, "resume": True, "trackers": []}) as run:
                run.register(model=Model())
                say(**{f"{folder} {last}": [(random.random(), torch.rand(1).item()) for _ in run.steps(last)]})
    """
    ranks = launch(script.replace("JOBS", '[("unbroken", 4), ("run", 2), ("run", 4)]'))
    assert [rank["run 2"] + rank["run 4"] for rank in ranks] == [rank["unbroken 4"] for rank in ranks]
    assert ranks[0]["run 4"] != ranks[1]["run 4"]

    more = launch(script.replace("JOBS", '[("run", 5)]'), size=3)
    shared, own = zip(*(rank["run 5"][0] for rank in more), strict=True)
    assert (len(set(shared)), len(set(own))) == (1, 3)
    assert not {*shared, *own} & {number for rank in ranks for step in rank["unbroken 4"] for number in step}
