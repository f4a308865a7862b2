"""The MLflow backend. Only `store`, `sender` and `remote_run` import mlflow, so they are imported late."""
