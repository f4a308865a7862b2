"""The MLflow backend. Only `destination` and `store` import mlflow, and only a tracker that is built imports them."""
