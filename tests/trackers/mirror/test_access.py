"""Getting at a store: keys that are renewed, regions and certificates.

S3, STS and SSO are one mock on loopback. No client of GCS or Azure is made: only the options for one are looked at.
"""

import hashlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from resultbus.trackers import MissingExtraError
from resultbus.trackers.mirror import access
from resultbus.trackers.mirror.client import Bucket, MirrorError
from support import wait_for
from support.buckets import NOWHERE, aim_at

URL = "s3://bucket/run"
SOURCE = "[source]\naws_access_key_id = dummy-source\naws_secret_access_key = dummy-secret\n"
ROLE = "role_arn = arn:aws:iam::123456789012:role/trainer\n"
SSO_ROLE = "sso_account_id = 123456789012\nsso_role_name = trainer\n"


class Amazon(ThreadingHTTPServer):
    """It takes the keys in `valid`, and adds those that it issues. They last for `minutes`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.valid, self.used = {}, {"dummy-key-id"}, []
        self.issued, self.minutes = 0, 60
        self.region, self.for_wrong_region = "us-east-1", 301

    def issue(self):
        self.issued += 1
        self.valid.add(key := f"dummy-issued-{self.issued}")
        return key, datetime.now(timezone.utc) + timedelta(minutes=self.minutes)

    def handle_error(self, request, client_address):
        """A client that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if action := re.match(rb"Action=(AssumeRole\w*)", body):
            status, answer = self._as_sts(action[1].decode())
        else:
            status, answer = self._as_sso() if self.path.startswith("/federation") else self._as_s3(body)
        self.send_response_only(status)
        headers = {"Content-Length": len(answer), "ETag": '"1"', "Last-Modified": self.date_time_string()}
        for name, value in {**headers, "x-amz-bucket-region": self.server.region}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer.encode())

    def _as_sts(self, action):
        key, expiry = self.server.issue()
        fields = {"AccessKeyId": key, "SecretAccessKey": "hush-1", "SessionToken": "hush-2"}
        text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        text = f"<Credentials>{text}<Expiration>{expiry.isoformat()}</Expiration></Credentials>"
        return 200, f"<{action}Response><{action}Result>{text}</{action}Result></{action}Response>"

    def _as_sso(self):
        assert self.headers["x-amz-sso_bearer_token"] == "dummy-login"
        key, expiry = self.server.issue()
        fields = {"accessKeyId": key, "secretAccessKey": "hush-1", "sessionToken": "hush-2"}
        return 200, json.dumps({"roleCredentials": {**fields, "expiration": int(expiry.timestamp() * 1000)}})

    def _as_s3(self, body):
        cloud, name = self.server, self.path.removeprefix("/bucket/run/")
        signed = re.search(r"Credential=(.*?)/\d+/(.*?)/", self.headers.get("Authorization", ""))
        if signed is None:
            return 403, ""
        cloud.used.append(signed[1])
        if signed[2] != cloud.region:
            return cloud.for_wrong_region, "<Error><Code>AuthorizationHeaderMalformed</Code></Error>"
        if signed[1] not in cloud.valid:
            echo = f"{signed[1]} {self.headers['x-amz-security-token']}"
            return 400, f"<Error><Code>ExpiredToken</Code><Message>{echo}</Message></Error>"
        if self.command == "PUT":
            cloud.objects[name] = body.decode()
            return 200, ""
        if name not in cloud.objects:
            return 404, "<Error><Code>NoSuchKey</Code></Error>"
        return (204, cloud.objects.pop(name)[:0]) if self.command == "DELETE" else (200, cloud.objects[name])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve  # noqa: N815

    def log_message(self, *args):
        pass


@pytest.fixture
def amazon(tmp_path):
    """Each service has its endpoint on loopback, the machine's role is not asked for, and the home folder is empty."""
    with Amazon() as server, patch.dict(os.environ, HOME=str(tmp_path), USERPROFILE=str(tmp_path), NO_PROXY="*"):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        aim_at(server.server_port)
        yield server
        server.shutdown()


def use_profile(settings, credentials=SOURCE):
    """In the place of keys in the variables."""
    Path(".aws").mkdir(exist_ok=True)
    Path(".aws/config").write_text(f"[profile work]\n{settings}")
    Path(".aws/credentials").write_text(credentials)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        del os.environ[f"AWS_{name}"]
    os.environ["AWS_PROFILE"] = "work"


def own_keys(key="dummy-key-id"):
    return f"[work]\naws_access_key_id = {key}\naws_secret_access_key = dummy-secret\n"


def log_in(amazon, hours=1):
    """What `aws sso login` leaves. Returns the settings of a profile that uses it."""
    expiry = datetime.now(timezone.utc) + timedelta(hours=hours)
    token = Path(".aws/sso/cache", f"{hashlib.sha1(b'company').hexdigest()}.json")
    token.parent.mkdir(parents=True, exist_ok=True)
    token.write_text(json.dumps({"accessToken": "dummy-login", "expiresAt": expiry.isoformat()}))
    session = f"[sso-session company]\nsso_start_url = {amazon.address}\nsso_region = us-east-1\n"
    return f"{SSO_ROLE}sso_session = company\n{session}"


def through_a_program(amazon):
    """It reads its input to the end, which must not be the requests to the store."""
    fields = "'Version': 1, 'AccessKeyId': 'dummy-key-id', 'SecretAccessKey': 'dummy-secret'"
    Path("keys.py").write_text(f"import json, sys; sys.stdin.read(); print(json.dumps({{{fields}}}))")
    return f'credential_process = "{sys.executable}" keys.py\n'


def with_web_identity(amazon):
    Path("token").write_text("dummy-identity")
    return f"{ROLE}web_identity_token_file = token\n"


def as_a_role(amazon):
    return f"{ROLE}source_profile = source\n"


@pytest.mark.heavy
@pytest.mark.parametrize("profile", [as_a_role, log_in, with_web_identity])
def test_temporary_keys_are_renewed_before_they_expire(amazon, profile):
    use_profile(profile(amazon))
    amazon.minutes = 4
    with Bucket(URL) as bucket:
        bucket.write("a", b"1")
        first, amazon.minutes = amazon.used[-1], 60
        wait_for(lambda: bucket.read("a") and amazon.used[-1] != first)
        issued = amazon.issued
        time.sleep(0.15)  # For so long obstore does not ask for keys again.
        assert (bucket.read("a")[0], amazon.issued) == (b"1", issued)


@pytest.mark.heavy
def test_a_profile_may_get_its_keys_from_a_program(amazon):
    use_profile(through_a_program(amazon))
    with Bucket(URL) as bucket:
        bucket.write("a", b"1")
    assert amazon.objects == {"a": "1"}


@pytest.mark.heavy
def test_a_profile_brings_its_endpoint_and_region_and_is_read_again_when_its_keys_are_refused(amazon):
    amazon.region = "eu-north-1"
    use_profile(f"region = eu-north-1\nendpoint_url = {amazon.address}\n", own_keys())
    # Nothing else would keep a request on loopback if the profile were passed over.
    os.environ["AWS_ENDPOINT"] = f"http://127.0.0.1:{NOWHERE}"
    del os.environ["AWS_ENDPOINT_URL"]
    with Bucket(URL) as bucket:
        bucket.write("a", b"1")
        assert len(amazon.used) == 1
        amazon.valid = {"dummy-new"}
        Path(".aws/credentials").write_text(own_keys("dummy-new"))
        with pytest.raises(MirrorError, match="ExpiredToken"):
            bucket.read("a")
        assert bucket.read("a")[0] == b"1"


@pytest.mark.heavy
def test_an_expired_login_is_named_and_no_message_has_the_keys(amazon):
    use_profile(log_in(amazon, hours=-1))
    with Bucket(URL) as bucket, pytest.raises(MirrorError, match="Token has expired"):
        bucket.read("a")
    log_in(amazon)
    with Bucket(URL) as bucket:
        assert bucket.read("a") is None
        amazon.valid.clear()
        with pytest.raises(MirrorError, match=r"ExpiredToken: \*\*\* \*\*\*$"):
            bucket.read("a")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("", "there are no AWS credentials; set AWS_PROFILE"),
        ("credential_process = ./no-such-program\n", "no-such-program"),
        (f"{ROLE}web_identity_token_file = no-such-token\n", "no-such-token"),
        (f"{ROLE}source_profile = source\nmfa_serial = dummy\n", "asks for an MFA code"),
        (f"{ROLE}source_profile = source\nca_bundle = no-such.pem\n", "no-such.pem"),
    ],
)
def test_a_profile_that_cannot_be_used_does_not_pass_for_an_empty_bucket(amazon, settings, problem):
    use_profile(settings)
    with Bucket(URL) as bucket, pytest.raises(MirrorError, match=problem):
        bucket.read("head.json")
    assert amazon.used == []


def test_keys_in_the_variables_need_no_botocore_and_a_profile_says_what_to_install(amazon, monkeypatch):
    Path("botocore.py").write_text("raise ModuleNotFoundError('No module named botocore')")
    monkeypatch.syspath_prepend(Path.cwd())
    with Bucket(URL) as bucket:
        assert bucket.read("a") is None
    use_profile("", own_keys())
    with Bucket(URL) as bucket, pytest.raises(MissingExtraError, match=r"resultbus\[cloud\]"):
        bucket.read("a")


@pytest.mark.heavy
@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_is_found_in_another_region(amazon, status):
    amazon.region, amazon.for_wrong_region = "eu-north-1", status
    with Bucket(URL) as bucket:
        bucket.write("a", b"1")
        assert (bucket.read("a")[0], len(amazon.used)) == (b"1", 3)
        amazon.region = "eu-west-1"
        with pytest.raises(MirrorError, match="set AWS_REGION"):
            bucket.read("a")


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the program openssl")
def test_a_store_may_have_a_certificate_of_its_own(amazon):
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    subprocess.run([*new, "-keyout", "issuer.key", "-out", "issuer.pem", "-subj", "/CN=issuer"], check=True)
    own = "-keyout own.pem -out own.pem -subj /CN=store -CA issuer.pem -CAkey issuer.key"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*new, *own.split(), *extensions.split()], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("own.pem")
    amazon.socket = context.wrap_socket(amazon.socket, server_side=True)
    os.environ["AWS_ENDPOINT_URL"] = amazon.address.replace("http", "https")
    with Bucket(URL) as bucket, pytest.raises(MirrorError, match=r"certificate is not trusted.*AWS_CA_BUNDLE"):
        bucket.read("a")
    with patch.dict(os.environ, AWS_CA_BUNDLE="issuer.pem"), Bucket(URL) as bucket:
        bucket.write("a", b"1")
    use_profile("ca_bundle = issuer.pem\n", own_keys())
    with Bucket(URL) as bucket:
        assert bucket.read("a")[0] == b"1"


def test_a_missing_key_does_not_end_a_deletion(amazon):
    os.environ["AWS_DISABLE_BULK_DELETE"] = "true"  # The client then deletes key by key, as that of GCS does.
    amazon.objects = {str(number): "x" for number in range(100)}
    with Bucket(URL) as bucket:
        bucket.delete(["never arrived", *amazon.objects])
    assert amazon.objects == {}


def test_google_gets_its_default_credentials_with_a_scope():
    stand_ins = {
        "google.auth": SimpleNamespace(default=lambda scopes: (scopes, "project")),
        "obstore.auth.google": SimpleNamespace(GoogleCredentialProvider=lambda credentials: ("from", credentials)),
    }
    with patch.dict(sys.modules, stand_ins), patch.dict(os.environ, clear=True):
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        assert access.gcs_options() == {"credential_provider": ("from", scopes)}
        os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"] = "dummy"
        assert access.gcs_options() == {}


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"ACCOUNT": "lab", "KEY": "ZHVtbXk="}, {"account_name": "lab", "account_key": "ZHVtbXk="}),
        ({"ACCOUNT": "lab"}, {"account_name": "lab"}),
        ({"ACCOUNT_NAME": "lab", "CONNECTION_STRING": "AccountName=other"}, {}),
        (
            {"CONNECTION_STRING": "AccountName=lab;AccountKey=ZHVtbXk=;EndpointSuffix=example;", "ACCOUNT": "other"},
            {"account_name": "lab", "endpoint": "https://lab.blob.example", "account_key": "ZHVtbXk="},
        ),
        (
            {"CONNECTION_STRING": "BlobEndpoint=https://lab.blob.example/;SharedAccessSignature=sv=1&sig=dummy"},
            {"account_name": "lab", "endpoint": "https://lab.blob.example/", "sas_key": "sv=1&sig=dummy"},
        ),
        ({"CONNECTION_STRING": "UseDevelopmentStorage=true"}, {"use_emulator": True}),
    ],
)
def test_the_variables_of_azures_command_line_are_read(variables, options):
    with patch.dict(os.environ, {f"AZURE_STORAGE_{name}": value for name, value in variables.items()}, clear=True):
        assert access.azure_options() == options
