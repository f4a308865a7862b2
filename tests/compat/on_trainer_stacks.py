"""The conformance suite on what is built on the Hugging Face Trainer."""

import inspect

import pytest

from conformance import test_conformance as suite
from conformance.test_conformance import fit, in_new_process, train, unbroken  # noqa: F401

SHAPES = {
    "sft": ("plain", "peft"),
    "dpo": ("plain", "peft"),
    "sentences": ("plain", "peft", "router"),
    "zero2": ("plain", "peft"),
    "zero3": ("plain", "peft", "tied"),
}
OF_EACH_MODEL = [
    suite.test_the_best_weights_come_back_bit_for_bit,
    suite.test_the_best_weights_come_back_in_another_process,
    suite.test_a_kill_and_a_resume_equal_an_unbroken_run,
    suite.test_fine_tuning_from_a_checkpoint_takes_its_weights_and_keeps_the_new_settings,
]
OF_THE_PLAIN_MODEL = [
    suite.test_a_nan_stops_the_run_and_keeps_the_good_checkpoints,
    suite.test_a_stopped_run_trains_no_further_when_it_is_requeued,
    suite.test_a_new_learning_rate_that_is_allowed_takes_effect,
    suite.test_a_crash_and_a_pruning_leave_the_true_status_at_once,
    suite.test_the_frameworks_own_stopper_keeps_its_count_and_its_stop,
    suite.test_background_saves_and_slim_checkpoints_change_no_result,
]
# With an adapter, DPO refuses `from_checkpoint`.
REFUSED = [("dpo", "peft", OF_EACH_MODEL[-1])]
CASES = [
    pytest.param(stack, shape, check, id=f"{stack}-{shape}-{check.__name__.removeprefix('test_')}")
    for stack, shapes in SHAPES.items()
    for shape in shapes
    for check in OF_EACH_MODEL + (OF_THE_PLAIN_MODEL if shape == "plain" else [])
    if (stack, shape, check) not in REFUSED
]


@pytest.mark.parametrize(("stack", "shape", "check"), CASES)
def test_a_stack_conforms(request, stack, shape, check):
    given = {"framework": f"stacks.{stack}", "shape": shape}
    check(*(given.get(name) or request.getfixturevalue(name) for name in inspect.signature(check).parameters))
