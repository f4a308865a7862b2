import dataclasses
import pickle
from datetime import date
from pathlib import Path
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from resultbus.trackers import ConfigError
from resultbus.training import ConfigTracker, Section, one_per, start
from support import contents

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def module_of_the_user(monkeypatch, tmp_path):
    Path("my_data.py").write_text(
        "from dataclasses import dataclass\n"
        "@dataclass\nclass Settings:\n    size: int\n    folds: tuple[int, ...] = (1,)\n"
        "def build(settings, scale=1):\n    return settings.size * scale\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


class Schedule(BaseModel):
    kind: Literal["cosine", "linear"] = "cosine"
    warmup: int = Field(0, alias="warmUp")


class AsModel(BaseModel):
    epochs: int
    optimizers: list[str] = ["adam", "sgd"]
    lr: list[float] = one_per("optimizers", 1e-3)
    betas: list[tuple[float, float]] = one_per("optimizers", (0.9, 0.99))
    schedules: list[Schedule] = []
    root: Path = Path("data")
    data: Section | None = None


@dataclasses.dataclass
class AsDataclass:
    epochs: int
    optimizers: list[str] = dataclasses.field(default_factory=lambda: ["adam", "sgd"])
    lr: list[float] = one_per("optimizers", 1e-3)  # noqa: RUF009
    betas: list[tuple[float, float]] = one_per("optimizers", (0.9, 0.99))  # noqa: RUF009
    schedules: list[Schedule] = dataclasses.field(default_factory=list)
    root: Path = Path("data")
    data: Section | None = None


def typed(model, **params):
    with start({"trackers": "memory", "params": {"epochs": 1} | params}, params=model) as run:
        return run


both = pytest.mark.parametrize("model", [AsModel, AsDataclass])


@both
def test_params_come_back_typed_are_logged_with_their_defaults_and_start_the_same_run_again(model):
    run = typed(model, epochs="3", root="x", schedules={"warmUp": 2}, data={"module": "my_data", "size": "4"})
    assert (type(run.params), run.params.epochs, run.params.root) == (model, 3, Path("x"))
    assert run.params.schedules == [Schedule(warmUp=2)]
    logged = run.trackers[0].params
    assert (logged["lr"], logged["data/module"], logged["data/folds"]) == ((1e-3, 1e-3), "my_data", (1,))
    for config in (run.dir / "config.yaml", run.config, {"trackers": "memory", "params": run.params}):
        with start(config, params=model) as again:
            assert (again.params, again.config) == (run.params, run.config)


@both
@pytest.mark.parametrize(
    ("params", "lr", "betas"),
    [
        ({"lr": 0.1, "betas": [0.5, 0.6]}, [0.1, 0.1], [(0.5, 0.6)] * 2),
        ({"lr": [0.1, 0.2], "betas": [[1, 2], [3, 4]]}, [0.1, 0.2], [(1, 2), (3, 4)]),
        ({"optimizers": "adam"}, [1e-3], [(0.9, 0.99)]),
    ],
)
def test_a_setting_is_given_once_or_once_per_optimizer(model, params, lr, betas):
    given = typed(model, **params).params
    assert (given.lr, given.betas) == (lr, betas)


@both
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"lr": [1, 2, 3]}, "lr: 'lr' has 3 values but 'optimizers' has 2"),
        ({"lr": [1]}, "lr: 'lr' has 1 value but 'optimizers' has 2"),
        ({"lr": [1, "x"]}, "lr.1: should be a valid number"),
        ({"optimizers": [[]]}, "optimizers.0: should be a valid string"),
        ({"epochs": "many"}, "epochs: should be a valid integer"),
        ({"lrr": 1}, "lrr: unknown setting 'lrr'; did you mean 'lr'?"),
        ({"schedules": [{}, {"warmup": 1}]}, "schedules.1.warmup: unknown setting 'warmup'; did you mean 'warmUp'?"),
        ({"schedules": {"kind": "cosin"}}, "schedules.0.kind: should be 'cosine' or 'linear', got 'cosin'; did you"),
        ({"data": {"module": "my_dat"}}, "data.module: cannot import 'my_dat'"),
        ({"data": {"modul": "my_data"}}, "data.modul: unknown setting 'modul'; did you mean 'module'?"),
        ({"data": {"module": "json"}}, "data.module: the module 'json' needs a pydantic model or a dataclass"),
        ({"data": {"module": "my_data", "sise": 1}}, "data.sise: unknown setting 'sise'; did you mean 'size'?"),
        ({"data": {"module": "my_data"}}, "data.size: missing"),
        ({"data": {"classpath": "my_data.Settings", "size": "x"}}, "data.size: should be a valid integer"),
        ({"data": {"classpath": "torch.nn.Linear", "bais": 1}}, "data.bais: unknown setting 'bais'; did you mean"),
        ({"data": {"classpath": "torch.nn.Linear", "in_features": 0.5}}, "data.in_features: should be a valid int"),
        ({"data": "my_data"}, "data: expected a mapping with either `module` or `classpath`"),
    ],
)
def test_a_bad_param_names_its_place_and_leaves_nothing(model, params, message):
    with pytest.raises(ConfigError) as error:
        typed(model, **params)
    assert str(error.value).startswith(f"params.{message}")
    assert not Path("runs").exists()


@both
def test_a_misspelt_param_that_is_required_is_called_misspelt(model):
    Path("run.yaml").write_text("params: {epoch: 1}")
    with pytest.raises(ConfigError, match=r"^run.yaml: params.epoch: unknown setting 'epoch'; did you mean 'epochs'"):
        start("run.yaml", params=model)


@pytest.mark.parametrize("extra", ["ignore", "allow", "forbid"])
def test_a_model_that_says_what_to_do_with_extra_keys_is_obeyed(extra):
    class Open(BaseModel):
        model_config = ConfigDict(extra=extra)
        epochs: int

    if extra == "forbid":
        with pytest.raises(ConfigError, match=r"unknown setting 'epocs'; did you mean 'epochs'"):
            typed(Open, epocs=2)
    else:
        assert ("epocs" in typed(Open, epocs=2).config["params"]) == (extra == "allow")


def test_the_users_validator_speaks_and_a_secret_reaches_no_file():
    class Guarded(BaseModel):
        epochs: int
        token: SecretStr

        @field_validator("epochs")
        @classmethod
        def is_odd(cls, epochs):
            if epochs % 2 == 0:
                raise ValueError("must be odd")
            return epochs

    with pytest.raises(ConfigError, match=r"^params.epochs: must be odd$"):
        typed(Guarded, epochs=2, token="x")
    run = typed(Guarded, token="hunter2")
    assert run.params.token.get_secret_value() == "hunter2"
    assert not any(b"hunter2" in content for content in contents(run.dir).values())


def test_a_dataclass_may_hold_a_class_that_pydantic_does_not_know():
    @dataclasses.dataclass
    class WithDevice:
        epochs: int
        device: torch.device | None = None

    assert typed(WithDevice, device=torch.device("cpu")).params == WithDevice(1, torch.device("cpu"))


class Scaled(BaseModel):
    epochs: int
    lr: float = 0.5
    gpus: int = 4

    @model_validator(mode="after")
    def scale(self):
        self.lr *= self.gpus
        return self


class Renamed(BaseModel):
    epochs: int
    lr: float = Field(0.1, validation_alias="learning_rate")
    kind: type = int


@dataclasses.dataclass
class Derived:
    epochs: int
    total: int = dataclasses.field(init=False, default=0)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (Scaled, {}),
        (Renamed, {"learning_rate": 2}),
        (Derived, {}),
        (None, {"by_class": {0: 1.5}, "day": date(2026, 1, 2)}),
    ],
)
def test_the_record_gives_the_same_params_again_where_their_dump_would_not(model, params):
    run = typed(model, **params)
    with start(run.dir / "config.yaml", params=model) as again:
        assert again.params == run.params


def test_variables_and_words_lie_over_the_models_defaults_and_a_secret_must_be_given_again(monkeypatch):
    class Nested(Scaled):
        K: int = 1
        sizes: list[int] = [1, 2]
        schedule: Schedule = Schedule(kind="linear", warmUp=5)
        token: SecretStr

    monkeypatch.setenv("RESULTBUS_PARAMS__K", "3")
    words = ["params.epochs=1", "params.sizes.0=7", "params.schedule.warmup=6", "params.token=123456789"]
    with start({"trackers": "csv"}, words, params=Nested) as run:
        assert (run.params.K, run.params.sizes, run.params.schedule) == (3, [7, 2], Schedule(kind="linear", warmUp=6))
    assert run.params.token.get_secret_value() == "123456789"
    assert not any(b"123456789" in content for content in contents(run.dir).values())
    with pytest.raises(ConfigError, match=r"params.token: missing"):
        start(run.dir / "config.yaml", params=Nested)


def test_an_object_with_a_config_will_do_for_a_section():
    class Encoder(ConfigTracker):
        def __init__(self, weights, root):
            self.given = weights, root

    assert typed(AsModel, data=Encoder({1: 2}, Path("a"))).params.data.build().given == ({1: 2}, Path("a"))


def test_what_is_no_model_is_refused():
    with pytest.raises(ConfigError, match="expected a pydantic model or a dataclass"):
        typed(dict)


def test_the_other_field_must_come_first():
    class Backwards(BaseModel):
        epochs: list[int] = one_per("optimizers")
        optimizers: list[str] = []

    with pytest.raises(ConfigError, match="'optimizers', which must be a field that is declared before it"):
        typed(Backwards)


def test_a_section_builds_what_it_names_and_can_be_pickled():
    module = Section({"module": "my_data", "size": 2, "folds": 5})
    assert (module.settings.folds, module.build(scale=3), pickle.loads(pickle.dumps(module)).build()) == ((5,), 6, 2)
    assert Section({"classpath": "my_data.Settings", "size": 2}).build() == module.source.Settings(2)
    adam = Section({"classpath": "torch.optim.Adam", "lr": "1e-2", "betas": [0.5, 0.6]})
    assert adam.build(params=[torch.zeros(1)]).defaults.items() >= {"lr": 0.01, "betas": (0.5, 0.6)}.items()
    with pytest.raises(ConfigError, match=r"^params: Adam needs this setting"):
        adam.build()
    with pytest.raises(ConfigError, match=r"^lr: is set by the script"):
        adam.build(params=[torch.zeros(1)], lr=1)


def test_without_a_model_nothing_in_the_params_is_imported():
    with start({"trackers": [], "params": {"data": {"module": "no_such_module"}}}) as run:
        assert run.params == {"data": {"module": "no_such_module"}}


def test_values_in_the_place_of_a_model_get_the_call_that_was_meant():
    with pytest.raises(ConfigError, match=r'start\(config, {"params": '):
        start({"dir": "run"}, params={"lr": 0.1})
    assert not Path("run").exists()
