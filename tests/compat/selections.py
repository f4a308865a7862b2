"""The test files that the parts of `make compat` run, as patterns below tests/."""

from pathlib import Path

TESTS = Path(__file__).parents[1]

FRAMEWORKS = [
    "conformance/test_*.py",
    "training/test_recovery_with_torch.py",
    "training/frameworks/test_frameworks.py",
    "training/frameworks/lightning/test_*.py",
    "training/frameworks/transformers/test_trainer.py",
    "training/frameworks/transformers/test_trainer_jobs.py",
    "training/frameworks/transformers/test_trainer_weights.py",
    "training/frameworks/test_keras.py",
    "training/frameworks/test_boosting_and_rl.py",
    "training/frameworks/test_logger_slot.py",
]
MLFLOW = [
    "trackers/backends/mlflow/test_mlflow*.py",
    "trackers/delivery/test_*.py",
    "listeners/logs/test_mlflow_runs.py",
]
"""Without test_workspaces.py, since only recent clients and servers have workspaces."""
POSTGRES = [*MLFLOW, "compat/on_postgres.py"]
RAY = ["compat/on_ray.py"]
STACKS = ["compat/on_*stacks*.py"]


def files(patterns):
    """Raises if a pattern matches nothing: a test that has moved must not drop out unnoticed."""
    found = []
    for pattern in patterns:
        matches = sorted(path for path in TESTS.glob(pattern) if path.is_file())
        if not matches:
            raise FileNotFoundError(f"no file matches tests/{pattern}; correct it in tests/compat/selections.py")
        found += matches
    return found
