"""What SLURM's environment says about the job."""

import os
import time

from .errors import ConfigError


def seconds_left() -> float | None:
    """Until the job's time limit, or None outside a SLURM job."""
    end = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    if end.isdecimal():
        return max(0.0, int(end) - time.time())
    if end or "SLURM_JOB_ID" in os.environ:
        raise ConfigError(
            f"this SLURM job does not give its end (SLURM_JOB_END_TIME is {end or 'not set'}); "
            "give the job's time limit as the duration, with `scope: job`"
        )
    return None
