"""A real fine-tuning job: distilgpt2 with LoRA, killed and resumed. Each job is a process of its own."""

import pytest

from support import fine_tuning
from support.processes import KilledError, NewProcesses

pytestmark = pytest.mark.heavy


def test_a_killed_job_resumes_like_an_unbroken_one_and_its_best_loads_in_a_new_process(request):
    processes = NewProcesses(fine_tuning.__name__)
    request.addfinalizer(processes.close)
    unbroken = processes.call(fine_tuning.train, "unbroken")
    with pytest.raises(KilledError):
        processes.call(fine_tuning.train, "broken", killed_at=2)
    resumed = processes.call(fine_tuning.train, "broken")

    assert list(unbroken.adapter_after) == [1, 2, 3, 4]
    assert resumed.adapter_after == {step: unbroken.adapter_after[step] for step in (2, 3, 4)}
    assert resumed.best == unbroken.best
    step, loss = resumed.best
    assert step < 4, "it overfits, so the best is not the last"
    assert processes.call(fine_tuning.evaluate_best, "broken") == (unbroken.adapter_after[step], loss)
