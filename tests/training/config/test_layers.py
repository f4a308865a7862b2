from pathlib import Path

import pytest
from omegaconf import OmegaConf

from resultbus.trackers import ConfigError, ResultbusWarning
from resultbus.training import RunConfig, start
from resultbus.training.config.layers import Layers
from support import LOSS, readers

BASE = """\
trackers: [memory]
monitor: {metric: loss, mode: min, smooth: {median: 3}}
stop: [{type: early_stopping, patience: 5}]
params: {lr: 1, Dropout: 0, data: {module: a, size: 1}, layers: [1, 2]}
"""


@pytest.fixture(autouse=True)
def base():
    Path("base.yaml").write_text(BASE)


def resolved(*configs, overrides=None, **environment):
    return Layers(["base.yaml", *configs], environment, overrides).resolve(params_are_checked=False)


def test_each_layer_wins_over_those_before(monkeypatch):
    Path("second.toml").write_text("name = 'second'\n[params]\na = 'file'\nb = 'file'\nc = 'file'")
    monkeypatch.setenv("RESULTBUS_PARAMS__B", "environment")
    monkeypatch.setenv("RESULTBUS_PARAMS__C", "environment")
    with start(["base.yaml", Path("second.toml")], ["params.c=word"]) as run:
        assert [run.params[name] for name in ("lr", "a", "b", "c")] == [1, "file", "environment", "word"]
        assert (run.config["name"], run.config["resume"]) == ("second", False)
        run.log_metrics({"loss": 1})


def test_a_variable_swaps_the_backend_with_no_edit_and_the_config_is_logged_there(monkeypatch, sqlite_uri):
    monkeypatch.setenv("RESULTBUS_TRACKERS", "mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    with start("base.yaml") as run:
        run.log_metrics({"loss": 1})
    stored = readers.from_mlflow(sqlite_uri, run.trackers[0].run_id)
    assert stored.series == {"loss": [(1, 1)]}
    assert (
        stored.params.items() >= {"lr": "1", "resultbus/stop/0/patience": "5", "resultbus/monitor/mode": "min"}.items()
    )
    monkeypatch.delenv("RESULTBUS_TRACKERS")
    with start(run.dir / "config.yaml") as again:
        assert again.config == run.config
        again.log_metrics({"loss": 1})


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"data": {"size": 2}}, {"data": {"module": "a", "size": 2}}),
        ({"data": {"module": "a", "more": 2}}, {"data": {"module": "a", "size": 1, "more": 2}}),
        ({"data": {"module": "b"}}, {"data": {"module": "b"}}),
        ({"data": {"classpath": "a.B"}}, {"data": {"classpath": "a.B"}}),
        ({"layers": [3], "lr": None}, {"layers": [3], "lr": None}),
        (None, {}),
    ],
)
def test_mappings_merge_unless_they_name_different_things_and_lists_are_replaced(layer, expected):
    assert (
        resolved({"params": layer}).params
        == resolved(overrides={"params": layer}).params
        == resolved().params | expected
    )


def test_another_metric_inherits_neither_mode_nor_smoothing():
    assert resolved({"monitor": {"smooth": {"ema": 0.5}}}).monitor.settings() == LOSS | {"smooth": {"ema": 0.5}}
    assert resolved({"monitor": {"metric": "f1", "mode": "max"}}).monitor.settings() == {"metric": "f1", "mode": "max"}
    with pytest.raises(ConfigError, match=r"^monitor.mode: missing"):
        resolved({"monitor": {"metric": "f1"}})
    with pytest.raises(ConfigError, match=r"^monitor.mode: missing"):
        resolved(overrides="monitor.metric=f1")
    words = ["monitor.mode=max", "monitor.metric=f1", "stop.0.steps=1", "stop.0.type=max_steps"]
    for config in (resolved(overrides=words), resolved(overrides=words[::-1])):
        assert (config.monitor.settings(), config.stop) == (
            {"metric": "f1", "mode": "max"},
            [{"type": "max_steps", "steps": 1}],
        )


def test_params_that_are_named_like_our_settings_merge_like_any_other():
    first, second = (
        {"params": dict.fromkeys(("smooth", "monitor"), keys)}
        for keys in ({"type": 1, "metric": 1, "a": 1}, {"type": 2, "metric": 2})
    )
    params = resolved(first, second).params
    assert params["smooth"] == params["monitor"] == {"type": 2, "metric": 2, "a": 1}


def test_a_run_config_and_an_omegaconf_config_are_layers_with_only_what_they_set():
    config = resolved(RunConfig(name="a"), OmegaConf.create({"params": {"x": [2], "lr": "${params.x}"}}))
    assert (config.name, config.trackers, config.params["lr"], type(config.params["x"])) == ("a", ["memory"], [2], list)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-7", -7),
        ("True", True),
        ("null", None),
        ("[1, {a: b}]", [1, {"a": "b"}]),
        ("'7'", "7"),
        ("007", "007"),
        ("a: b #c", "a: b #c"),
        ("*x=y", "*x=y"),
        ("no", "no"),
        ("{prompt}", "{prompt}"),
        ("!!python/name:os.system", "!!python/name:os.system"),
    ],
)
def test_a_word_or_a_variable_is_read_as_people_mean_it(text, value):
    for config in (resolved(overrides=f"--params.lr={text}"), resolved(RESULTBUS_PARAMS__LR=text)):
        assert repr(config.params["lr"]) == repr(value)


def test_words_reach_lists_and_leave_names_as_text():
    words = [
        "stop[0].patience=2",
        "trackers=csv, memory",
        "trackers.0.metrics=a/*,b",
        "name=1.10",
        "dir=2026",
        "tags.a=[x",
    ]
    config = resolved(overrides=words)
    assert (config.stop[0]["patience"], config.trackers) == (2, [{"type": "csv", "metrics": ["a/*", "b"]}, "memory"])
    assert (config.name, config.dir, config.tags) == ("1.10", Path("2026"), {"a": "[x"})


@pytest.mark.parametrize("when", ["blowup", {"type": "blowup"}])
def test_words_reach_the_lists_of_recover(when):
    words = ["recover.when.0.patience_steps=0", "recover.items=model,ema"]
    recover = resolved({"recover": {"when": when}}, overrides=words).recover
    assert (recover.when, list(recover.items)) == ([{"type": "blowup", "patience_steps": 0}], ["model", "ema"])


@pytest.mark.parametrize(("word", "meant"), [("lr=2", "params.lr"), ("stop.patience=2", "stop.0.patience")])
def test_an_override_that_skips_a_level_is_told_its_path(word, meant):
    with pytest.raises(ConfigError, match=meant):
        resolved(overrides=word)


def test_tags_by_name_are_added_to_a_list_of_tags():
    assert resolved({"tags": ["a"]}, RESULTBUS_TAGS__SITE="x").tags == {"a": "true", "site": "x"}
    assert resolved({"tags": ["a"]}, {"tags": {"site": "x"}}).tags == {"a": "true", "site": "x"}


def test_variables_find_keys_in_any_case_apply_a_section_before_its_parts_and_are_unset_when_empty():
    variables = {"STOP__0__STEPS": "4", "STOP": "max_steps", "PARAMS__DROPOUT": "0.5", "TRACKERS": ""}
    config = resolved(**{f"RESULTBUS_{name}": text for name, text in variables.items()})
    assert (config.stop, config.trackers) == ([{"type": "max_steps", "steps": 4}], ["memory"])
    assert config.params == resolved().params | {"Dropout": 0.5}


@pytest.mark.parametrize(
    ("second", "environment", "words", "message"),
    [
        ("stop: [{type: max_steps}]", {}, [], "second.yaml: stop.0.steps: MaxSteps needs"),
        ("stop: {type: max_steps, steps: x}", {}, ["name=a"], "second.yaml: stop.0.steps: should be"),
        ("monitor: {warmup_steps: -1}", {}, ["monitor.mode=max"], "second.yaml: monitor.warmup_steps: should be"),
        ("name: [", {}, [], "second.yaml: cannot be read: line 1"),
        ("name: a", {"STOP__0__PATIENCE": "0"}, [], "RESULTBUS_STOP__0__PATIENCE: stop.0.patience: should be"),
        ("name: a", {"TRACKERS": "mlfow"}, [], "RESULTBUS_TRACKERS: trackers.0: unknown tracker 'mlfow'; did you"),
        ("name: a", {"TRACKER": "csv"}, [], "RESULTBUS_TRACKER: unknown setting 'tracker'; did you mean 'trackers'?"),
        ("name: a", {"PARAMS_LR": "1"}, [], "RESULTBUS_PARAMS_LR: is no setting; two underscores lead into one"),
        ("name: a", {"STOP": "[a"}, [], "RESULTBUS_STOP: stop: cannot be read"),
        ("name: a", {}, ["stop.0.patiense=1"], "overrides: stop.0.patiense: unknown setting 'patiense'; did you"),
        ("name: a", {}, ["resume"], "overrides: expected a word such as 'stop.0.patience=3', got 'resume'"),
        ("name: a", {}, ["a..b=1"], "overrides: cannot read 'a..b' as the path of a setting"),
    ],
)
def test_an_error_names_the_layer_that_caused_it(second, environment, words, message, monkeypatch):
    Path("second.yaml").write_text(second)
    for name, text in environment.items():
        monkeypatch.setenv(f"RESULTBUS_{name}", text)
    with pytest.raises(ConfigError) as error:
        start(["base.yaml", "second.yaml"], words)
    assert str(error.value).startswith(message)


def test_an_error_in_the_first_file_is_not_blamed_on_later_layers():
    Path("base.yaml").write_text(BASE.replace("patience: 5", "patience: 0"))
    with pytest.raises(ConfigError, match=r"^base.yaml: stop.0.patience"):
        start(["base.yaml", {"name": "a"}], ["stop.0.min_delta=1"])


PARAMS = {"learning_rate": 1, "layers": 1, "optimizer": {"momentum": 0}, "heads": [{"width": 1}]}


@pytest.mark.parametrize(
    ("later", "environment", "overrides", "message"),
    [
        ({}, {}, ["params.learning_rte=2"], "overrides: params.learning_rte: .* did you mean 'learning_rate'"),
        ({}, {}, ["params.layer=3"], r"did you mean 'layers'\? To add it, write \+params.layer"),
        ({}, {}, ["params.optimzer.momentum=1"], "params.optimzer: .* did you mean 'optimizer'"),
        ({}, {}, ["params.optimizer.momentun=1"], "did you mean 'momentum'"),
        ({}, {}, ["params.heads.0.widht=1"], "params.heads.0.widht: .* did you mean 'width'"),
        ({}, {}, {"params": {"learning-rate": 2}}, "did you mean 'learning_rate'"),
        ({}, {"PARAMS__LEARNINGRATE": "2"}, [], "RESULTBUS_PARAMS__LEARNINGRATE: .* beside params.learning_rate"),
        ({"params": {"lerning_rte": 2}}, {}, [], "did you mean 'learning_rate'"),
    ],
)
def test_a_misspelt_param_is_refused_before_anything_is_written(later, environment, overrides, message, monkeypatch):
    for name, text in environment.items():
        monkeypatch.setenv(f"RESULTBUS_{name}", text)
    with pytest.raises(ConfigError, match=message):
        start([{"dir": "run", "params": PARAMS}, later], overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize(("old", "new"), [("learning_rate", "lr"), ("wd", "weight_decay"), ("lr", "LR")])
def test_another_way_to_write_a_param_is_refused(old, new):
    with pytest.raises(ConfigError, match=f"did you mean '{old}'"):
        start({"params": {old: 1}}, {f"params.{new}": 2})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("beta1", "beta2"),
        ("dropout", "dropout2"),
        ("batch_size", "val_batch_size"),
        ("num_encoder_layers", "num_decoder_layers"),
        ("min_lr", "max_lr"),
        ("top_k", "top_p"),
        ("weight_decay_g", "weight_decay_d"),
        ("model", "mode"),
        ("seed", "speed"),
        ("t", "T"),
        ("_", "__"),
    ],
)
def test_a_param_that_only_resembles_another_is_added(old, new):
    layers = Layers({"params": {old: 1}}, {}, {f"params.{new}": 2})
    assert layers.resolve(params_are_checked=False).params == {old: 1, new: 2}


def test_a_look_alike_is_added_with_a_plus_or_beside_the_other():
    for config in (
        resolved(overrides=["+params.layer=3"]),
        resolved(overrides={"+params.layer": 3}),
        resolved({"params": {"layer": 3, "layers": [1, 2]}}),
        resolved({"params": {"layer": None, "layers": [1, 2]}}, RESULTBUS_PARAMS__LAYER="3"),
    ):
        assert (config.params["layer"], config.params["layers"]) == (3, [1, 2])


def test_a_section_that_is_replaced_may_spell_its_params_otherwise():
    config = resolved({"params": {"data": {"module": "b", "SIZE": 2}}})
    assert config.params["data"] == {"module": "b", "SIZE": 2}
    heads = [{"width": 1, "widths": 2}]
    assert resolved({"params": {"heads": [{"width": 1}]}}, {"params": {"heads": heads}}).params["heads"] == heads


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RESULTBUS_PATIENCE", "did you mean RESULTBUS_STOP__0__PATIENCE"),
        ("RESULTBUS_LR", "did you mean RESULTBUS_PARAMS__LR"),
        ("RESULTBUS_EARLY_STOPPING__PATIENCE", "unknown setting 'early_stopping'"),
        ("RESULTSBUS_TRACKERS", "did you mean RESULTBUS_TRACKERS"),
        ("RESULT_BUS_STOP__0__PATIENCE", "did you mean RESULTBUS_STOP__0__PATIENCE"),
        ("RESULBUS_FROM_CHECKPOINT", "did you mean RESULTBUS_FROM_CHECKPOINT"),
    ],
)
def test_a_variable_that_was_meant_as_a_setting_is_refused(name, message):
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}"):
        resolved(**{name: "3"})


def test_the_variables_of_other_programs_end_no_job():
    of_kubernetes = {
        "RESULTBUS_PORT": "tcp://127.0.0.1:80",
        "RESULTBUS_PORT_80_TCP_ADDR": "127.0.0.1",
        "RESULTBUS_MIRROR_SERVICE_HOST": "127.0.0.1",
    }
    assert resolved(**of_kubernetes, RESULTS_DIR="out", RESULT_DIR="out") == resolved()
    with pytest.warns(ResultbusWarning, match="RESULTBUS_VERSION is ignored"):
        assert resolved(RESULTBUS_VERSION="1.0") == resolved()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 29))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "#" * 1_000_001, "is larger than 1,000,000 bytes"),
        ("a.yaml", LAUGHS, "line 18, column 12: its aliases make it more than 1,000,000 characters"),
        ("a.yaml", f"a: &a {'x' * 1000}\nb: [{'*a, ' * 1000}]", "its aliases make it more"),
        ("a.yaml", "params: &a {again: *a}", "its aliases make it more"),
        ("a.yaml", "[" * 500_000, "line 1, column 31: is nested more than 30 levels deep"),
        ("a.yaml", "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40)), "is nested more"),
        ("a.json", "[" * 40 + "]" * 40, "is nested more"),
        ("a.json", "[" * 500_000, "is nested more"),
        ("a.toml", "a = " + "[" * 500_000, "is nested more"),
        ("a.toml", "a." * 400_000 + "a = 1", "is nested more"),
        ("a.yaml", "params: {a: &a {x: 1}, b: {<<: *a, y: 1, y: 2}}", "line 1, column 42: found duplicate key 'y'"),
        ("a.yaml", "resume: !!bool maybe", "line 1, column 9"),
        ("a.yaml", "params:\n  day: 2020-13-45", "line 2, column 8: month must be"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_a_limit_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}"):
        start(name)


def test_an_endless_file_is_refused_and_aliases_within_the_limits_work():
    with pytest.raises(ConfigError, match="is larger than"):
        start("/dev/zero")
    Path("more.yaml").write_text("params: {a: &a {x: 1, y: 1}, b: {<<: *a, y: 2}}")
    assert resolved("more.yaml", overrides=["params.a.x=3"]).params.items() >= {"b": {"x": 1, "y": 2}}.items()
