"""How obstore gets at a store: its address, region, certificates and keys, found where that cloud's own tools look.

By itself obstore reads only variables, and has names of its own for some. This file belongs to the process of
`transfers.py`, and so imports none of resultbus. A cloud's library is imported only if it is needed.
"""

import importlib
import os
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Options = dict[str, Any]
"""Arguments for one of obstore's stores."""

secrets_in_use: set[str] = set()
"""Those that no variable holds by itself. A store may repeat them in an answer."""

# botocore renews keys with as little as 5 minutes left. By default obstore would keep them for 25.
_KEYS_ARE_KEPT_FOR = timedelta(minutes=1)
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GOOGLE_VARIABLES_OF_OBSTORE = ("SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")


def s3_options() -> Options:
    """Keys from the variables, or else from botocore: a profile, SSO, an assumed role, or the machine's own role."""
    region = os.environ.get("AWS_REGION")
    certificates = os.environ.get("AWS_CA_BUNDLE")
    needs_keys = not os.environ.get("AWS_ACCESS_KEY_ID") and not _is_true("AWS_SKIP_SIGNATURE")
    config_file = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
    options: Options = {}
    if needs_keys or os.path.isfile(os.path.expanduser(config_file)):  # noqa: PTH111, PTH113 - these never raise
        session = _aws_session()
        region = session.get_config_variable("region")
        certificates = session.get_config_variable("ca_bundle")
        options["endpoint"] = _configured_endpoint(session)
        options["credential_provider"] = _aws_keys(session) if needs_keys else None
    options["region"] = region
    options["client_options"] = {"root_certificate": Path(certificates).read_bytes()} if certificates else None
    return _given(options)


def s3_region(bucket: str) -> str | None:
    """Ask S3 where the bucket is. It also tells those who may not look into it."""
    botocore: Any = importlib.import_module("botocore")
    unsigned = importlib.import_module("botocore.config").Config(signature_version=botocore.UNSIGNED)
    client = _aws_session().create_client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT"), config=unsigned)
    try:
        answer = client.head_bucket(Bucket=bucket)
    except botocore.exceptions.ClientError as error:
        answer = error.response
    return answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")


def gcs_options() -> Options:
    """Google's default credentials. obstore would refuse a file for a federated or an impersonated account."""
    if _is_true("GOOGLE_SKIP_SIGNATURE") or any(name.startswith(_GOOGLE_VARIABLES_OF_OBSTORE) for name in os.environ):
        return {}
    # Left to itself, the provider asks for no scope, without which a service account gets no token.
    credentials, _ = importlib.import_module("google.auth").default(scopes=_GOOGLE_SCOPES)
    return {"credential_provider": importlib.import_module("obstore.auth.google").GoogleCredentialProvider(credentials)}


def azure_options() -> Options:
    """What the variables of Azure's command line say, unless obstore's own name the account."""
    if os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        return {}
    connection = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if not connection:
        account, key = os.environ.get("AZURE_STORAGE_ACCOUNT"), os.environ.get("AZURE_STORAGE_KEY")
        return _given({"account_name": account, "account_key": key})
    pairs = (part.partition("=") for part in connection.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if account and not endpoint:
        host = f"{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
        endpoint = f"{fields.get('defaultendpointsprotocol', 'https')}://{host}"
    if not endpoint:
        raise ValueError("AZURE_STORAGE_CONNECTION_STRING has neither an AccountName nor a BlobEndpoint")
    keys = _given({"account_key": fields.get("accountkey"), "sas_key": fields.get("sharedaccesssignature")})
    secrets_in_use.update(keys.values())
    return {"account_name": account or urlsplit(endpoint).netloc.partition(".")[0], "endpoint": endpoint, **keys}


def _aws_session() -> Any:
    session = importlib.import_module("botocore.session").get_session()
    # botocore knows only AWS_DEFAULT_REGION, and without any region it may refuse to assume a role.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    session.set_config_variable("region", region or "us-east-1")
    return session


def _configured_endpoint(session: Any) -> str | None:
    """That of a variable or of the profile. None stands for Amazon's, whose address goes by the region."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    lookup = importlib.import_module("botocore.configprovider").ConfiguredEndpointProvider
    return lookup(session.full_config, session.get_scoped_config(), "s3").provide()


def _aws_keys(session: Any) -> Any:
    if session.get_credentials() is None:
        raise ValueError("there are no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret")
    provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(session, ttl=_KEYS_ARE_KEPT_FOR)

    def current_keys() -> dict[str, Any]:
        try:
            keys = provider()
        except EOFError:
            raise ValueError("the profile asks for an MFA code, which a running job cannot give") from None
        secrets_in_use.update(value for value in keys.values() if isinstance(value, str))
        return keys

    return current_keys


def _is_true(variable: str) -> bool:
    """As obstore reads it."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _given(options: Options) -> Options:
    return {name: value for name, value in options.items() if value}
