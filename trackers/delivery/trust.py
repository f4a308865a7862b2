"""Which MLflow stores a run's cursors may name. A tracking URI can make MLflow or SQLAlchemy load code."""

import os
import re

from ...common.secrets import redact

# Any other scheme or driver is a plugin's. Of a database's options, some name a plugin, a library or a file.
_OPTION = r"(timeout|connect_timeout|sslmode|charset)=[\w.-]+"
_PLAIN_URI = re.compile(
    r"(https?|file)://.*|databricks(-uc)?(://.*)?|([A-Za-z]:)?[^:]*"
    rf"|(sqlite|postgresql(\+psycopg2?)?|mysql(\+pymysql|\+mysqldb)?)://[^?]*(\?{_OPTION}(&{_OPTION})*)?"
)


def is_plain_store(uri: object) -> bool:
    """Whether opening a stored `uri` loads nothing that the run has chosen. The user's own variable may name any."""
    return not uri or bool(_PLAIN_URI.fullmatch(str(uri))) or uri == redact(os.environ.get("MLFLOW_TRACKING_URI", ""))
