"""The conformance suite on what is built on the Hugging Face Trainer, and on its ways to shard and to average."""

import inspect

import pytest

from conformance import test_conformance as suite
from conformance.subjects.stacks.two_ranks import on_two_ranks
from conformance.test_conformance import fit, train, unbroken  # noqa: F401
from conformance.test_conformance import in_new_process as in_one_process  # noqa: F401

SHAPES = {
    "stacks.sft": ("plain", "peft"),
    "stacks.dpo": ("plain", "peft"),
    "stacks.sentences": ("plain", "peft", "router"),
    "stacks.zero2": ("plain", "peft"),
    "stacks.zero3": ("plain", "peft", "tied"),
    "stacks.fsdp2": ("plain", "peft", "tied"),
}
ZERO = ("stacks.zero2", "stacks.zero3")
FINE_TUNING = suite.test_fine_tuning_from_a_checkpoint_takes_its_weights_and_keeps_the_new_settings
NAN = suite.test_a_nan_stops_the_run_and_keeps_the_good_checkpoints
RESUMING = suite.test_a_resume_equals_an_unbroken_run_with_averaging_and_on_a_plateau
OF_EACH_MODEL = [
    suite.test_the_best_weights_come_back_bit_for_bit,
    suite.test_the_best_weights_come_back_in_another_process,
    suite.test_a_kill_and_a_resume_equal_an_unbroken_run,
    FINE_TUNING,
]
OF_THE_PLAIN_MODEL = [
    NAN,
    RESUMING,
    suite.test_a_stopped_run_trains_no_further_when_it_is_requeued,
    suite.test_training_again_after_the_stop_is_refused_and_leaves_the_weights_alone,
    suite.test_a_new_learning_rate_that_is_allowed_takes_effect,
    suite.test_a_crash_and_a_pruning_leave_the_true_status_at_once,
    suite.test_the_frameworks_own_stopper_keeps_its_count_and_its_stop,
    suite.test_the_frameworks_own_best_is_the_runs,
    suite.test_background_saves_and_slim_checkpoints_change_no_result,
]
# With an adapter, DPO refuses `from_checkpoint`. DeepSpeed skips the update after a NaN loss.
EXEMPT = [("stacks.dpo", "peft", FINE_TUNING), *((zero, "plain", NAN) for zero in ZERO)]
CASES = [
    (framework, shape, "plateau", check)
    for framework, shapes in SHAPES.items()
    for shape in shapes
    for check in OF_EACH_MODEL + (OF_THE_PLAIN_MODEL if shape == "plain" else [])
    if (framework, shape, check) not in EXEMPT
] + [
    ("transformers", "plain", "averaging", check)
    for check in (RESUMING, suite.test_the_best_checkpoint_has_the_averaged_weights_that_were_scored)
]


@pytest.fixture(scope="module")
def in_new_process(in_one_process):  # noqa: F811
    def call(job, framework, *arguments, **keywords):
        if framework in (*ZERO, "stacks.fsdp2"):
            return in_one_process(on_two_ranks, framework, job, *arguments, **keywords)
        return in_one_process(job, framework, *arguments, **keywords)

    return call


@pytest.mark.parametrize(("framework", "shape", "feature", "check"), CASES)
def test_a_stack_conforms(request, framework, shape, feature, check):
    given = {"framework": framework, "shape": shape, "feature": feature}
    check(*(given.get(name) or request.getfixturevalue(name) for name in inspect.signature(check).parameters))
