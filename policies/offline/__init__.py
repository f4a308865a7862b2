"""Running policies outside a run: on a stored log, or on a growing one."""
