"""`make compat`: the tests at the newest and the oldest supported versions, and against other MLflow servers."""
