"""One config through every framework, and then what is particular to each."""

import itertools
import math
import pickle
import random
import signal
from pathlib import Path

import pytest

from resultbus.listeners.loggers import patching
from resultbus.trackers import ConfigError, MetricsLogged, ResultbusWarning, StepEnded
from resultbus.training import start
from support import Clock, frameworks, kept, readers, run_python, skip_before

pytestmark = pytest.mark.heavy

SCORES = [5.0, 3.0, 4.0, 2.0, 2.5, 6.0, 7.0, 1.0]
CONFIG = {
    "dir": "run",
    "trackers": ["console", "tensorboard"],
    "stop": {"type": "early_stopping", "patience": 3},
    "checkpoints": {"keep": {"type": "best", "keep": 2}},
}


def run_for(name, key=None, **changes):
    return start(CONFIG | {"monitor": {"metric": key or frameworks.KEYS[name], "mode": "min"}} | changes)


def fit(name, scores=SCORES, config=None, **options):
    frameworks.as_if_requeued()
    with run_for(name, **config or {}) as run:
        done = run.resumed_step
        options |= {"keras": {"initial_epoch": done}, "xgboost": {"rounds_done": done}}.get(name, {})
        return run, getattr(frameworks, name)(run.callback(name), scores, **options)


each_framework = pytest.mark.parametrize("name", frameworks.KEYS)


@each_framework
def test_one_config_gives_the_same_stop_and_checkpoints_and_restores_the_best_weights(name):
    run, trained = fit(name)
    assert (run.stop.step, run.best, kept(run)) == (7, (4, 2), [4, 5, 7])
    assert list(trained.weights_at) == list(range(1, 8))
    logged = readers.from_tensorboard("run/tensorboard").series
    assert logged[frameworks.KEYS[name]] == list(enumerate(SCORES[:7], start=1))
    for which, step in [("best", 4), (5, 5), ("last", 7)]:
        assert trained.weights() != trained.weights_at[step]
        run.restore(which)
        assert trained.weights() == trained.weights_at[step]
    assert patching._patches == {}


@each_framework
def test_a_run_that_is_not_stopped_saves_its_last_step(name):
    run, trained = fit(name, [1.0, 2.0, 3.0], {"checkpoints": {}})
    assert (run.stop, kept(run)) == (None, [1, 3])
    run.restore("best")
    run.restore("last")
    assert trained.weights() == trained.weights_at[3]


@each_framework
def test_a_resumed_run_gives_the_path_from_which_the_framework_goes_on_like_an_unbroken_one(name):
    _, unbroken = fit(name, config={"dir": "unbroken"})
    fit(name, SCORES[:5], {"resume": True})
    run, resumed = fit(name, config={"resume": True})
    assert (run.resumed_from.step, run.stop.step, kept(run)) == (5, 7, [4, 5, 7])
    assert list(resumed.weights_at) == [6, 7]
    assert resumed.weights() == (
        unbroken.weights() if name == "xgboost" else pytest.approx(unbroken.weights(), abs=1e-5)
    )


@each_framework
def test_a_run_from_another_runs_checkpoint_trains_on_from_its_weights(name):
    old, unbroken = fit(name, SCORES[:3], {"dir": "old"})
    with run_for(name, from_checkpoint=old.checkpoints[-1]) as run:
        callback = run.callback(name)
        assert callback.resume_path is None
        trained = getattr(frameworks, name)(callback, SCORES[:1])
    if name == "xgboost":  # Its steps are the model's trees.
        assert (kept(run), trained.weights()[:3]) == ([4], unbroken.weights())
    else:
        assert kept(run) == [1]
        assert math.dist(trained.weights(), unbroken.weights()) < math.dist(trained.weights(), unbroken.weights_at[1])


@each_framework
def test_a_stopped_run_that_is_requeued_saves_and_decides_nothing_more(name):
    fit(name)
    run, again = fit(name, config={"resume": True})
    assert (run.stop.step, run.best, kept(run)) == (7, (4, 2), [4, 5, 7])
    assert again.weights_at == {}


def test_forgetting_the_resume_path_is_an_error_and_not_a_fresh_start():
    fit("keras", SCORES[:2])
    with (
        run_for("keras", resume=True) as run,
        pytest.raises(ConfigError, match=r"at step 2, but keras starts from step 0"),
    ):
        frameworks.keras(run.callback("keras"), SCORES)


def test_an_unknown_framework_gets_the_nearest_name():
    with start({"trackers": []}) as run, pytest.raises(ConfigError, match="did you mean 'lightning'"):
        run.callback("lightening")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["lightning", "keras"])
def test_we_stop_where_the_frameworks_own_early_stopping_does(name, seed):
    rng = random.Random(seed)
    scores = [rng.randrange(8) / 4 - step / 8 for step in range(8)] + [9.0] * 4
    patience, delta = rng.randint(1, 3), rng.choice([0, 0.25, 0.5])
    if name == "keras":
        from keras.callbacks import EarlyStopping
    else:
        from lightning.pytorch.callbacks import EarlyStopping
    theirs = EarlyStopping(frameworks.KEYS[name], mode="min", patience=patience, min_delta=delta)
    stopped_at = max(getattr(frameworks, name)(None, scores, callbacks=[theirs]).weights_at)
    stop = {"type": "early_stopping", "patience": patience, "min_delta": delta}
    run, ours = fit(name, scores, {"stop": stop, "checkpoints": False})
    assert run.stop.step == max(ours.weights_at) == stopped_at


# Lightning


def test_lightning_counts_optimizer_steps_and_ignores_the_sanity_check_and_a_later_validate():
    with run_for("lightning") as run:
        trained = frameworks.lightning(run.callback("lightning"), SCORES, batches=4, accumulate_grad_batches=2)
        run.restore("best")
        trained.trainer.validate(trained.trainer.model, trained.trainer.val_dataloaders, verbose=False)
    assert (run.stop.step, run.best, kept(run)) == (14, (8, 2), [8, 10, 14])
    assert trained.weights() == trained.weights_at[8]
    logged = readers.from_journal(run.dir).series
    assert logged["val_loss"] == [*zip(range(2, 15, 2), SCORES, strict=False), (8, -99)]
    assert logged["late"] == [(2 * epoch + 2, epoch) for epoch in range(7)]
    assert [step for step, _ in logged["train_loss_step"]] == list(range(1, 15))


def test_lightning_gives_a_rare_value_from_the_modules_own_hook_to_its_own_step():
    with run_for("lightning", "rare", stop={"type": "early_stopping", "patience": 1}, checkpoints={}) as run:
        trained = frameworks.lightning(run.callback("lightning"), [1.0] * 3, batches=4, log_every_n_steps=50)
    logged = readers.from_journal(run.dir).series
    assert logged["rare"] == logged["rare_too"] == [(3, 3), (6, 0), (9, 3)]
    assert (trained.trainer.global_step, run.restore("best").step, trained.weights()) == (9, 6, trained.weights_at[6])


def test_lightnings_plain_key_of_a_step_and_epoch_metric_is_the_epochs():
    with run_for("lightning", "train_loss") as run:
        frameworks.lightning(run.callback("lightning"), [1.0] * 2, batches=4)
    logged = readers.from_journal(run.dir).series
    assert (logged["train_loss"], len(logged["train_loss_step"])) == (logged["train_loss_epoch"], 8)


@pytest.mark.parametrize(
    ("name", "options"), [("lightning", {"validate_first": True}), ("transformers", {"eval_on_start": True})]
)
def test_an_evaluation_before_training_is_recorded_but_is_no_rival_of_the_best(name, options):
    run, _ = fit(name, **options)
    step, value = readers.from_journal(run.dir).series[frameworks.KEYS[name]][0]
    assert (step, value < 2) == (0, True)
    assert (run.stop.step, run.best, kept(run)) == (7, (4, 2), [4, 5, 7])


def test_lightning_validating_inside_an_epoch_stops_there():
    run, trained = fit("lightning", SCORES, batches=4, val_check_interval=1, max_epochs=2)
    assert (run.stop.step, trained.trainer.global_step, kept(run)) == (7, 7, [4, 5, 7])
    run.restore("best")
    assert trained.weights() == trained.weights_at[4]


def test_lightning_epochs_without_a_validation_use_up_no_patience():
    run, _ = fit("lightning", [9.0, 1.0, 9.0, 2.0, 9.0, 3.0], check_val_every_n_epoch=2)
    assert run.stop is None
    assert readers.from_journal(run.dir).series["val_loss"] == [(2, 1), (4, 2), (6, 3)]


@pytest.mark.filterwarnings("ignore:the run ended without")
@pytest.mark.parametrize("setting", ["min_epochs", "min_steps"])
def test_lightning_settings_that_overrule_a_stop_are_refused(setting):
    with pytest.raises(ConfigError, match="overrule a stop"):
        fit("lightning", **{setting: 8})


def test_lightnings_own_early_stopping_gets_a_warning_and_its_last_step_is_saved():
    from lightning.pytorch.callbacks import EarlyStopping

    with pytest.warns(ResultbusWarning, match="Lightning's EarlyStopping can end training"):
        run, _ = fit("lightning", callbacks=[EarlyStopping("val_loss", patience=1)], config={"checkpoints": {}})
    assert (run.stop, kept(run)) == (None, [2, 3])


def test_lightning_under_its_older_name():
    script = """
        import pytorch_lightning
        from resultbus.training import start
        from support import Clock, frameworks

        with start({"monitor": {"metric": "val_loss", "mode": "min"}}) as run:
            frameworks.lightning(run.callback("lightning"), [2.0, 1.0, 3.0], package="pytorch_lightning")
        assert [checkpoint.step for checkpoint in run.checkpoints] == [2, 3]
    """
    run_python(script, warm=True)


# Hugging Face


def test_the_trainer_evaluating_by_steps_stops_inside_an_epoch_and_a_later_evaluation_changes_nothing():
    with run_for("transformers") as run:
        options = {"batches": 4, "eval_strategy": "steps", "eval_steps": 1, "pretrained": True}
        trained = frameworks.transformers(run.callback("transformers"), scores := list(SCORES), **options)
        run.restore("best")
        scores[6] = 0.0
        trained.trainer.evaluate()
    assert (run.stop.step, trained.trainer.state.global_step, run.best, kept(run)) == (7, 7, (4, 2), [4, 5, 7])
    assert trained.weights() == trained.weights_at[4]
    assert readers.from_journal(run.dir).series["eval_score"][-2:] == [(7, 7), (4, 0)]
    assert (trained.trainer.args.output_dir, list(Path("out").iterdir())) == ("out", [])


def test_the_trainers_own_saves_and_rotation_touch_none_of_ours_nor_ours_theirs():
    with pytest.warns(ResultbusWarning, match="also saves and rotates"):
        run, trained = fit("transformers", save_strategy="steps", save_steps=2, save_total_limit=2)
    assert kept(run) == [4, 5, 7]
    assert sorted(path.name for path in Path("out").iterdir()) == ["checkpoint-4", "checkpoint-6"]
    run.restore("best")
    assert trained.weights() == trained.weights_at[4]


def test_the_trainer_logging_once_an_epoch_decides_at_that_step():
    stop = {"type": "early_stopping", "patience": 2}
    with run_for("transformers", "epoch", stop=stop, checkpoints={}) as run:
        options = {"batches": 4, "eval_strategy": "no", "logging_strategy": "epoch"}
        trained = frameworks.transformers(run.callback("transformers"), SCORES, **options)
    assert (run.stop.step, trained.trainer.state.global_step, kept(run)) == (12, 12, [4, 12])


def test_a_trainer_that_has_reached_max_steps_inside_an_epoch_stays_finished():
    for _ in range(2):
        options = {"batches": 4, "max_steps": 6, "eval_strategy": "steps", "eval_steps": 1}
        run, _ = fit("transformers", list(range(9, 0, -1)), {"resume": True, "checkpoints": {}}, **options)
        assert (kept(run), run.best.step) == ([6], 6)


def test_the_trainers_own_early_stopping_gets_a_warning_and_its_last_step_is_saved():
    from transformers import EarlyStoppingCallback

    skip_before("transformers", "4.49", "it needs load_best_model_at_end, which is refused")
    options = {"callbacks": [EarlyStoppingCallback(1)], "metric_for_best_model": "score", "greater_is_better": False}
    with pytest.warns(ResultbusWarning, match="EarlyStoppingCallback can end training"):
        run, trained = fit("transformers", config={"checkpoints": {}}, **options)
    assert (run.stop, kept(run)) == (None, [2, trained.trainer.state.global_step])


def test_the_trainer_saves_by_schedule_between_evaluations():
    checkpoints = {"save": {"type": "every", "frequency": 3}, "keep": {"type": "last", "keep": 9}}
    run, trained = fit(
        "transformers", config={"checkpoints": checkpoints}, batches=4, num_train_epochs=2, logging_steps=2
    )
    assert kept(run) == [3, 6, 8]
    run.restore(3)
    assert trained.weights() == trained.weights_at[3]


@pytest.mark.filterwarnings("ignore:the run ended without")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_strategy": "best", "metric_for_best_model": "loss"}, "overrules"),
        ({"save_strategy": "epoch", "load_best_model_at_end": True}, "run.restore"),
    ],
)
def test_trainer_settings_that_fight_ours_are_refused(options, message):
    if options["save_strategy"] == "best":
        skip_before("transformers", "4.47", "it has no such strategy")
    with pytest.raises(ConfigError, match=message):
        fit("transformers", **options)


# Keras, PyKEEN and XGBoost


@pytest.mark.parametrize("ours_first", [False, True])
def test_keras_putting_its_best_weights_back_does_not_reach_our_last_checkpoint(ours_first):
    from keras.callbacks import EarlyStopping

    theirs = EarlyStopping("val_score", mode="min", patience=1, restore_best_weights=True)
    with run_for("keras", checkpoints={}) as run:
        ours = run.callback("keras")
        trained = frameworks.keras(None, SCORES, callbacks=[ours, theirs] if ours_first else [theirs, ours])
    last = run.restore("last")
    assert (last.step, trained.weights()) == (3, trained.weights_at[3])


def test_after_an_interrupt_another_fit_goes_on():
    from keras.callbacks import LambdaCallback

    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    with run_for("keras") as run:
        with pytest.raises(KeyboardInterrupt):
            frameworks.keras(run.callback("keras"), SCORES, callbacks=[LambdaCallback(on_epoch_begin=interrupt)])
        frameworks.keras(run.callback("keras"), SCORES, initial_epoch=2)
    assert (run.stop.step, kept(run)) == (7, [4, 5, 7])


def test_a_pykeen_pipeline_stops_on_its_real_evaluation_and_the_test_scores_decide_nothing():
    from pykeen.datasets import Nations
    from pykeen.pipeline import pipeline

    key, stop = (
        "validation/both.realistic.arithmetic_mean_rank",
        {"type": "early_stopping", "patience": 1, "min_delta": 99},
    )
    with run_for("pykeen", key, stop=stop, trackers=[]) as run:
        evaluation = {
            "evaluation_triples": Nations().validation.mapped_triples,
            "prefix": "validation",
            "use_tqdm": False,
        }
        evaluation["additional_filter_triples"] = Nations().training.mapped_triples
        callbacks = {"callbacks": [run.callback("pykeen"), "evaluation"], "callbacks_kwargs": [None, evaluation]}
        result = pipeline(
            dataset="nations", model="TransE", epochs=9, random_seed=0, training_kwargs=callbacks, use_tqdm=False
        )
    logged = readers.from_journal(run.dir).series
    assert (run.stop.step, len(result.losses), run.checkpoints[-1].step) == (2, 2, 2)
    assert logged["loss"] == list(enumerate(result.losses, start=1))
    assert run.best == min(logged[key], key=lambda point: point[1])
    assert logged["testing/both.realistic.hits_at_10"] == [(9, result.get_metric("hits@10"))]
    result.save_to_directory("saved")


def test_pykeens_own_stopper_putting_its_best_weights_back_does_not_reach_our_checkpoint():
    from pykeen.pipeline import pipeline
    from pykeen.training.callbacks import TrainingCallback

    weights_at = {}

    class Recorder(TrainingCallback):
        def post_epoch(self, epoch, **_):
            weights_at[epoch] = frameworks.numbers(self.model)

    theirs = {"stopper": "early", "stopper_kwargs": {"frequency": 1, "patience": 1, "relative_delta": 0.9}}
    with run_for("pykeen", "loss", trackers=[]) as run:
        callbacks = {"callbacks": [run.callback("pykeen"), Recorder()]}
        with pytest.warns(ResultbusWarning, match="PyKEEN's stopper"):
            model = pipeline(
                dataset="nations", model="TransE", epochs=9, training_kwargs=callbacks, random_seed=0, **theirs
            ).model
    assert frameworks.numbers(model) == weights_at[1]
    assert (run.restore("last").step, frameworks.numbers(model)) == (2, weights_at[2])


def test_xgboosts_own_early_stopping_leaves_no_stale_best_round_in_a_checkpoint():
    run, trained = fit("xgboost", early_stopping_rounds=9)
    run.restore("best")
    assert (trained.trainer.num_boosted_rounds(), trained.trainer.attr("best_iteration")) == (4, None)


def test_an_xgboost_estimator_takes_the_callback_and_can_still_be_pickled():
    import xgboost as xgb

    data = frameworks.INPUTS.numpy(), frameworks.INPUTS.sum(1).numpy()
    with run_for("xgboost", "validation_0/rmse") as run:
        model = xgb.XGBRegressor(n_estimators=50, n_jobs=1, callbacks=[run.callback("xgboost")])
        model.fit(*data, eval_set=[(data[0], -data[1])], verbose=False)
    assert (run.stop.step, run.restore("best").step) == (4, 1)
    assert pickle.loads(pickle.dumps(model)).get_booster().num_boosted_rounds() == 1


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_xgboost_cv_is_refused():
    import xgboost as xgb

    with run_for("xgboost") as run, pytest.raises(ConfigError, match=r"xgboost\.cv"):
        xgb.cv({}, xgb.DMatrix(frameworks.INPUTS.numpy(), [0] * 8), callbacks=[run.callback("xgboost")])


# Time and signals


@each_framework
def test_a_frameworks_evaluations_count_as_the_stage_validate(name):
    run, _ = fit(name, SCORES[:2], {"stop": {"type": "timer", "clock": itertools.count().__next__}})
    seconds = {key: points[-1][1] for key, points in readers.from_journal(run.dir).series.items() if "time/" in key}
    # The script for PyKEEN makes its scores up, and evaluates nothing.
    assert (seconds["time/train"] > 0, seconds["time/validate"] > 0, seconds["time/test"]) == (
        True,
        name != "pykeen",
        0,
    )
    assert patching._patches == {}


def test_pykeens_evaluation_after_training_counts_as_the_stage_test():
    from pykeen.datasets import Nations
    from pykeen.evaluation import RankBasedEvaluator

    with run_for("pykeen", stop={"type": "timer", "clock": itertools.count().__next__}) as run:
        model = frameworks.pykeen(run.callback("pykeen"), SCORES[:1]).trainer.model
        RankBasedEvaluator().evaluate(model, Nations().testing.mapped_triples, 64, use_tqdm=False)
    assert run.timer.time_elapsed("test") > 0


@pytest.mark.parametrize("name", ["lightning", "transformers"])
@pytest.mark.parametrize(("interval", "step"), [("step", 5), ("epoch", 8)])
def test_a_timer_stops_inside_an_epoch_only_if_it_may(name, interval, step):
    clock = Clock()
    with run_for(name, stop={"type": "timer", "duration": 5, "interval": interval, "clock": clock}) as run:
        run.bus.subscribe(lambda logged: setattr(clock, "now", logged.loop_step or clock.now), MetricsLogged)
        getattr(frameworks, name)(run.callback(name), [1.0] * 12 if name == "transformers" else [1.0] * 3, batches=4)
    assert (run.stop.step, kept(run)[-1]) == (step, step)


def test_sigterm_under_lightning_saves_and_stops_and_does_not_become_its_exception():
    with run_for("lightning", stop="preemption") as run:
        run.bus.subscribe(lambda ended: ended.step == 2 and signal.raise_signal(signal.SIGTERM), StepEnded)
        frameworks.lightning(run.callback("lightning"), SCORES)
    assert (run.stop.step, run.stop.resumable, kept(run)[-1]) == (3, True, 3)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("name", "scores"), [("lightning", [5.0, 6.0, 7.0]), ("transformers", [5.0] * 12)])
def test_a_pause_inside_an_epoch_adds_no_evaluation(name, scores):
    with run_for(name, stop="preemption") as run:
        run.bus.subscribe(lambda ended: ended.step == 5 and signal.raise_signal(signal.SIGUSR1), StepEnded)
        getattr(frameworks, name)(run.callback(name), scores, batches=4)
    assert (run.stop.step, kept(run)[-1]) == (6, 6)
    assert readers.from_journal(run.dir).series[frameworks.KEYS[name]] == [(4, 5)]


def test_sigterm_during_lightnings_sanity_check_is_a_resumable_stop():
    from lightning.pytorch.callbacks import LambdaCallback

    sender = LambdaCallback(on_sanity_check_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    with start({"trackers": [], "stop": "preemption"}) as run:
        frameworks.lightning(run.callback("lightning"), SCORES, callbacks=[sender])
    assert (run.stop.step, run.stop.resumable) == (0, True)


def test_restoring_reaches_the_booster_that_xgboosts_own_save_best_hands_back():
    import numpy as np
    import xgboost

    data = xgboost.DMatrix(inputs := np.random.default_rng(0).normal(size=(32, 2)), inputs[:, 0])
    with start({"trackers": [], "monitor": {"metric": "train/rmse", "mode": "max"}}) as run:
        callbacks = [run.callback("xgboost"), xgboost.callback.EarlyStopping(9, save_best=True)]
        booster = xgboost.train({"nthread": 1}, data, 4, evals=[(data, "train")], callbacks=callbacks)
        assert booster.num_boosted_rounds() == run.best.step == 1
        run.restore("last")
    assert booster.num_boosted_rounds() == 4
