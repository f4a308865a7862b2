import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from resultbus.training import start
from resultbus.training.config.files import parse_yaml, read_config
from support import ROOT, kept, reference, train
from support.cli import resultbus

EXPERIMENT = ROOT / "examples/experiment.yaml"


@pytest.mark.heavy
def test_it_shows_the_config_that_start_resolves_and_writes_nothing(monkeypatch):
    Path("a.yaml").write_text("trackers: [tensorboard, {type: mlflow, tracking_uri: 'sqlite:///a.db'}, wandb]\nname: a")
    Path("b.json").write_text(
        '{"params": {"uri": "http://me:secret@host/"}, "monitor": {"metric": "a", "mode": "max"}}'
    )
    monkeypatch.setenv("RESULTBUS_NAME", "b")
    shown = parse_yaml(resultbus("check", "a.yaml", "b.json", "params.lr=1e-3", "--steps", 3).out)
    assert sorted(path.name for path in Path().iterdir()) == ["a.yaml", "b.json"]
    assert (shown["name"], shown["params"]) == ("b", {"uri": "http://me:***@host/", "lr": 0.001})
    assert shown["checkpoints"]["save"] == ["best", {"type": "time", "interval": "10m"}]
    with start(["a.yaml", "b.json"], ["params.lr=1e-3", "trackers=[]"]) as run:
        run.log_metrics({"a": 1})
    assert run.config == shown | {"trackers": []}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stop: {type: max_steps, step: 1}", "stop.0.step: unknown setting 'step'; did you mean 'steps'?"),
        ("trackers: {type: mlflow, tracking_uri: 'htp://a'}", "trackers.0.tracking_uri: cannot use 'htp://a'"),
        ("trackers: {type: mlflow, offline: 7}", "trackers.0.offline: should be a valid boolean"),
        ("trackers: {type: wandb, mode: ofline}", "trackers.0.mode: should be 'online' or 'offline'"),
        ("trackers: {type: journal, every: 2}", "trackers: the run's own journal cannot be thinned"),
        ("resume: true", "dir: `resume` continues the run in one folder"),
    ],
)
def test_a_bad_config_exits_2_with_one_message(text, message):
    Path("run.yaml").write_text(text)
    _, out, err = resultbus("check", "run.yaml", status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"resultbus: run.yaml: {message}")


def test_what_only_this_machine_lacks_is_said_and_is_no_error():
    Path("run.yaml").write_text("from_checkpoint: not/yet")
    assert "could not start here now: from_checkpoint:" in resultbus("check", "run.yaml").err


@pytest.mark.parametrize(
    "config",
    [
        {"checkpoints": {"save": [{"type": "every", "frequency": 4}, {"type": "explicit", "steps": 7}],
                         "keep": [{"type": "last", "keep": 2}, {"type": "modulo", "divisor": 8}]}},
        {"checkpoints": {"save": {"type": "union", "bases": "every"}},
         "stop": {"type": "any", "of": {"type": "max_steps", "steps": 13}}},
    ],
)  # fmt: skip
def test_the_checkpoints_that_it_foresees_are_those_of_a_real_run(config):
    Path("run.json").write_text(json.dumps(config))
    written, stay = re.findall(r"#   (?:written|kept): +(.*)", resultbus("check", "run.json", "--steps", 22).out)
    run, model = train([None] * 22, monitor=None, **config)
    assert (written, stay) == (str(model.saves)[1:-1], str(kept(run))[1:-1])


def test_it_names_the_checkpoints_that_depend_on_the_log_or_the_clock():
    Path("run.yaml").write_text(
        "monitor: {metric: f1, mode: max, expect_within: 1}\ncheckpoints: {keep: {type: best, keep: 3}}"
    )
    assert resultbus("check", "run.yaml", "--steps", 9).out.splitlines()[-3:] == [
        "#   also written: each step whose f1 is among the best 3 so far",
        "#   also written: every 10m00s",
        "#   also kept: the best 3 by f1",
    ]


def test_what_recover_keeps_depends_on_the_log():
    Path("run.yaml").write_text(
        "checkpoints: {save: {type: every, frequency: 50}}\nrecover: {when: {type: blowup, monitor: loss, mode: min}}"
    )
    assert resultbus("check", "run.yaml", "--steps", 200).out.splitlines()[-3:] == [
        "#   kept:    200",
        "#   also written: the start, and each rollback",
        "#   also kept: a few from before any trouble that may yet be found",
    ]


@pytest.mark.heavy
def test_params_are_checked_by_the_model_beside_the_config():
    assert parse_yaml(resultbus("check", EXPERIMENT, "--params", "experiment.Params").out)["params"]["seed"] == 0
    assert (
        "did you mean 'noise'"
        in resultbus("check", EXPERIMENT, "params.dataset.nose=1", "--params", "experiment.Params", status=2).err
    )


@pytest.fixture(scope="module")
def schema():
    schema = json.loads(resultbus("check", "--schema").out)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_schema_takes_each_config_of_the_project_and_what_check_shows(schema):
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    configs = [parse_yaml(block) for block in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)]
    configs = [config for config in configs if "hydra" not in config]  # test_hydra.py runs that one.
    configs += map(read_config, [*ROOT.glob("examples/*.yaml"), ROOT / "tests/fixtures/format-1/config.yaml"])
    for config in [*configs, parse_yaml(resultbus("check", EXPERIMENT).out)]:
        schema.validate(config)


@pytest.mark.parametrize(
    "text",
    [
        "trakers: []",
        "trackers: tensorbord",
        "trackers: {type: tensorboard, port: 70000}",
        "stop: [{type: early_stopping, patiense: 1}]",
        "stop: {type: any, of: [{type: early_stopping, patience: 0}]}",
        "stop: {patience: 1}",
        "monitor: {metric: a, mode: minimum}",
        "checkpoints: {keep: {type: modulo}}",
    ],
)
def test_the_schema_refuses_what_check_refuses(schema, text):
    Path("run.yaml").write_text(text)
    resultbus("check", "run.yaml", status=2)
    assert not schema.is_valid(parse_yaml(text))


@pytest.mark.heavy
def test_the_schema_covers_the_users_params():
    schema = Draft202012Validator(
        json.loads(resultbus("check", EXPERIMENT, "--schema", "--params", "experiment.Params").out)
    )
    config = read_config(EXPERIMENT)
    schema.validate(config)
    assert not schema.is_valid(config | {"params": config["params"] | {"sead": 1}})


def test_the_reference_is_what_the_models_give():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


@pytest.mark.parametrize("number", [0, -1])
@pytest.mark.parametrize(
    "words", ["check a --steps", "clean a --keep", "weights a -o b --average", "replay a --workers", "watch a --pid"]
)
def test_a_count_below_one_is_refused(words, number):
    assert f"expected at least 1, got {number}" in resultbus(*words.split(), number, status=2).err
