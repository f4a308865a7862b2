import copy
import json
import re
import textwrap
from datetime import timedelta
from pathlib import Path

import pytest

from resultbus.listeners import MetricSelection
from resultbus.policies import LastCheckpointKeeper, replay
from resultbus.trackers import ConfigError, MemoryTracker
from resultbus.training import CheckpointConfig, RunConfig, start
from support import LOSS, Model, kept

SETTINGS = {
    "name": "é",
    "trackers": ["memory"],
    "monitor": {"metric": "loss", "mode": "min"},
    "stop": [{"type": "early_stopping", "patience": 2}],
    "checkpoints": {"keep": [{"type": "best", "keep": 2}]},
    "params": {"lr": 0.001, "limit": "1:12:00:00"},
}
TEXTS = {
    "run.yaml": """\
name: é
trackers: memory
monitor: {metric: loss, mode: min}
stop: {type: Early_Stopping, patience: 2}
checkpoints:
  keep: [{type: best, keep: 2}]
params: {lr: 1e-3, limit: 1:12:00:00}
""",
    "run.toml": """\
name = "é"
trackers = ["memory"]
monitor = {metric = "loss", mode = "min"}
checkpoints.keep = [{type = "best", keep = 2}]
params = {lr = 1e-3, limit = "1:12:00:00"}
[[stop]]
type = "early_stopping"
patience = 2
""",
    "run.JSON": json.dumps(SETTINGS, indent=2, ensure_ascii=False),
}
EXPECTED = (4, [1, 2, 4], SETTINGS["params"], "é")


def outcome(config, overrides=None):
    with start(config, overrides) as run:
        run.register(model=Model())
        for step in run.steps(9):
            run.log_metrics({"loss": abs(step - 2)})
    return run.stop.step, kept(run), run.params, run.trackers[0].events[0].name


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_format_as_people_save_it(name, encoding, newline):
    Path(name).write_text(TEXTS[name], encoding, newline=newline)
    assert outcome(name) == EXPECTED


@pytest.mark.parametrize("name", TEXTS)
def test_each_format_as_copied_from_a_web_page(name):
    text = re.sub(r"(?m)^.*?[:=] ", lambda start: start[0].replace(" ", "\xa0"), TEXTS[name])
    Path(name).write_text(text, "utf-8")
    assert outcome(name) == EXPECTED


FRENCH = "Question\xa0:\xa0oui\n-\xa0a:\xa0b\nx\xa0=\xa01\n"


@pytest.mark.parametrize(
    ("name", "text", "prompt"),
    [
        ("a.yaml", "params:\n  prompt: |\n" + textwrap.indent(FRENCH, "    "), FRENCH),
        ("a.yaml", "params:\n  prompt: |\n    \xa0\xa0a\n    b\n", "\xa0\xa0a\nb\n"),
        ("a.yaml", 'params:\n  prompt: "a\n    b:\xa0c"', "a b:\xa0c"),
        ("a.yaml", "params:\n  prompt: a\n    b:\xa0c", "a b:\xa0c"),
        ("a.yaml", "params:\n  prompt:\n  - Question\xa0:\xa0oui", ["Question\xa0:\xa0oui"]),
        ("web.yaml", "params:\n  prompt: 0.1\n   \xa0\n", 0.1),
        ("web.yaml", "params:\n  prompt: 1\n   \xa0# note\n", 1),
        ("web.yaml", "name\xa0:\xa0a\nparams:\n\xa0\xa0prompt\xa0:\xa00.1\n", 0.1),
        ("web.yaml", "params:\n\xa0 prompt:\xa0|\n" + textwrap.indent(FRENCH, "\xa0 \xa0 "), FRENCH),
        ("a.toml", f'[params]\nprompt = """\n\xa0{FRENCH}"""', f"\xa0{FRENCH}"),
        ("web.toml", f"# it's\n[params]\nprompt\xa0=\xa0'''\n{FRENCH}'''", FRENCH),
    ],
)
def test_no_break_spaces_stay_inside_a_value_and_nowhere_else(name, text, prompt):
    Path(name).write_text(text, "utf-8")
    with start(name, {"trackers": []}) as run:
        assert run.params == {"prompt": prompt}


def test_a_dict_and_a_run_config():
    assert outcome(SETTINGS) == outcome(RunConfig(**SETTINGS)) == EXPECTED


@pytest.mark.parametrize("checkpoints", [CheckpointConfig(keep="last"), {"pending": 1}, "off", None])
def test_a_replay_reads_a_config_as_a_run_does(checkpoints):
    config = SETTINGS | {"dir": "run", "checkpoints": checkpoints}
    stop, steps, *_ = outcome(config)
    replayed = replay("run", **dict(RunConfig(**config)))
    assert (replayed.stop.step, list(replayed.kept_checkpoints)) == (stop, steps)


def test_the_config_in_the_run_folder_starts_the_same_run_again():
    selection = MetricSelection("loss", mode="min", smooth={"mean": 1})
    save = [{"type": "best", "monitor": selection}, {"type": "time", "interval": timedelta(days=2)}]
    checkpoints = CheckpointConfig(
        save=save, keep=[{"type": "best", "keep": 2}, {"type": LastCheckpointKeeper, "keep": 1}]
    )
    config = SETTINGS | {"monitor": selection, "checkpoints": checkpoints, "trackers": MemoryTracker()}
    assert outcome(config) == outcome("runs/run_1/config.yaml") == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing\n", "stop:\nparams:\ntags:\ncheckpoints:\nmonitor:\n"])
def test_an_empty_config_gives_the_defaults(text, capsys):
    Path("run.yml").write_text(text)
    with start(Path("run.yml")) as run:
        assert (run.dir, run.params, run.best) == (Path("runs/run_1").absolute(), {}, None)
    assert "Run finished" in capsys.readouterr().out


def test_names_and_tags_that_yaml_reads_as_something_else_stay_text():
    Path("run.yaml").write_text("name: 2026-01-02\ntags: {1: 2.5}\ntrackers: memory\ncheckpoints: no")
    with start("run.yaml") as run:
        assert run.checkpoint(1, force=True) is None
    started = run.trackers[0].events[0]
    assert (started.name, started.tags) == ("2026-01-02", {"1": "2.5"})


@pytest.mark.parametrize("as_config", [dict, lambda settings: RunConfig(**settings)])
def test_overrides_change_single_settings_and_not_the_callers_config(as_config):
    settings = copy.deepcopy(SETTINGS)
    overrides = {"stop.0.patience": 3, "monitor.warmup_steps": 2, "checkpoints.keep.1": "last", "params.new.depth": 1}
    assert outcome(as_config(settings), overrides) == (6, [3, 4, 6], SETTINGS["params"] | {"new": {"depth": 1}}, "é")
    assert settings == SETTINGS


def test_overrides_reach_into_the_short_forms():
    config = {"trackers": "memory", "monitor": "loss", "stop": "early_stopping"}
    assert outcome(config, {"monitor.mode": "min", "stop.0.patience": 1})[0] == 3


def test_overrides_reach_into_the_defaults():
    with start({}, {"trackers.0.interval": 0, "trackers.1": "memory"}) as run:
        assert [type(tracker).__name__ for tracker in run.trackers] == ["ConsoleTracker", "MemoryTracker"]


def stopping(**settings):
    return {"stop": [{"type": "early_stopping", "patience": 1} | settings]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trakers": []}, "trakers: unknown setting 'trakers'; did you mean 'trackers'?"),
        ({"trackers": ["csv", "tensorbord"]}, "trackers.1: unknown tracker 'tensorbord'; did you mean 'tensorboard'?"),
        (
            {"trackers": {"type": "mlflow", "experimnt": 1}},
            "trackers.0.experimnt: unknown setting 'experimnt'; did you",
        ),
        ({"trackers": {"type": "tensorboard", "log_dir": "run.json/x"}}, "trackers.0.log_dir: cannot write to"),
        (
            stopping(type="early_stoping"),
            "stop.0.type: unknown stopper 'early_stoping'; did you mean 'early_stopping'?",
        ),
        (stopping(patiense=1), "stop.0.patiense: unknown setting 'patiense'; did you mean 'patience'?"),
        (stopping(monitr="a"), "stop.0.monitr: unknown setting 'monitr'; did you mean 'monitor'?"),
        (stopping(patience=0), "stop.0.patience: should be greater than or equal to 1, got 0"),
        (stopping(min_delta=-1), "stop.0.min_delta: should be greater than or equal to 0, got -1"),
        (stopping(monitor="acc"), "stop.0.monitor.mode: missing; say 'min' if a lower 'acc' is better"),
        (stopping(mode="max"), "stop.0.mode: 'max' contradicts the mode 'min' of 'loss'"),
        (stopping() | {"monitor": None}, "stop.0.monitor: missing"),
        ({"monitor": {"metric": "loss"}}, "monitor.mode: missing"),
        ({"monitor": "loss"}, "monitor.mode: missing"),
        ({"monitor": {"mode": "min"}}, "monitor.metric: MetricSelection needs this setting"),
        ({"monitor": LOSS | {"warmup": 1}}, "monitor.warmup: unknown setting 'warmup'; did you mean 'warmup_steps'?"),
        ({"checkpoints": {"kep": []}}, "checkpoints.kep: unknown setting 'kep'; did you mean 'keep'?"),
        ({"checkpoints": {"keep": 0}}, "checkpoints.keep.0: expected the name of a keeper, got 0"),
        ({"checkpoints": {"keep": {"type": "best", "keep": 0}}}, "checkpoints.keep.0.keep: should be greater than"),
        ({"checkpoints": {"keep": "modulo"}}, "checkpoints.keep.0.divisor: ModuloCheckpointKeeper needs this setting"),
        (
            {"checkpoints": {"save": {"type": "union", "bases": ["bset"]}}},
            "checkpoints.save.0.bases.0: unknown schedule",
        ),
        ({"checkpoints": {"pending": -1}}, "checkpoints.pending: should be greater than or equal to 0"),
        ({"checkpoints": ["best"]}, "checkpoints: expected a mapping of settings (save, keep, pending, background)"),
        ({"params": [1]}, "params: should be a valid dictionary"),
        ({"dir": "s3://key:secret@bucket/run"}, "dir: expected a local path, got the URI 's3://key:***@bucket/run'"),
        ({"dir": ""}, "dir: expected a path"),
        ({"dir": "run.json/runs/<autoindex>"}, "dir: cannot write to"),
        ({"dir": "new/deeper/" + "x" * 300}, "dir: cannot write to"),
        ({"dir": "runs/<auto_index>"}, "dir: unknown placeholder <auto_index>; did you mean <autoindex>?"),
    ],
)
def test_a_bad_config_fails_in_start_with_its_place_and_leaves_nothing(change, message):
    Path("run.json").write_text(json.dumps({"trackers": ["tensorboard", "csv"], "monitor": LOSS} | change))
    with pytest.raises(ConfigError) as error:
        start("run.json")
    assert str(error.value).startswith(f"run.json: {message}")
    assert [path.name for path in Path().iterdir()] == ["run.json"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stop.3.patience": 1}, "stop.3: cannot be overridden: expected a list index from 0 to 1"),
        ({"stop.patience": 1}, "stop.patience: cannot be overridden: expected a list index"),
        (5, "expected a word such as"),
        ({"checkpoints": False, "checkpoints.pending": 1}, "checkpoints.pending: cannot be overridden"),
        ({"name.x": 1}, "name.x: cannot be overridden"),
        ({"stop.0.patiense": 1}, "stop.0.patiense: unknown setting"),
    ],
)
def test_a_bad_override_names_its_place(overrides, message):
    with pytest.raises(ConfigError, match=f"^overrides: {message}"):
        start(SETTINGS, overrides)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"name: a\nname: b", "line 2, column 1: found duplicate key 'name'"),
        ("a.json", b'{"name": "a", "name": "b"}', "duplicate key 'name'"),
        ("a.toml", b'name = "a"\nname = "b"\n', "line 2"),
        ("a.yaml", b"stop:\n\t- x", "line 2"),
        ("a.yaml", b"name: !!python/object/apply:os.mkdir [made]", "could not determine a constructor"),
        ("a.yaml", b"- a list", "expected a mapping of settings"),
        ("a.yaml", b"\nname: \xe9", "line 2 is not valid UTF-8"),
        ("a.yaml", "name: a".encode("utf-16-le"), "save the file as UTF-8"),
        ("runs.yaml", None, "No such file or directory; did you mean 'run.yaml'?"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_says_why(name, content, message):
    Path(name if content else "run.yaml").write_bytes(content or b"")
    with pytest.raises(ConfigError, match=f"^{name}: ") as error:
        start(name)
    assert message in str(error.value)
    assert len(list(Path().iterdir())) == 1
