"""A real S3 server on loopback, which is SeaweedFS, and a gateway to it that fails on demand."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from resultbus.common.manifest import GENERATORS
from resultbus.trackers.mirror.client import Bucket, MirrorError
from resultbus.trackers.mirror.layout import read_blob, read_head, read_indexes

from . import ROOT, wait_for

WEED = shutil.which("weed", path=ROOT / ".venv/seaweedfs/bin") or shutil.which("weed")
NO_SERVER = (
    "there is no S3 server: `make object-store` installs SeaweedFS from conda-forge, for which it needs micromamba"
)
BUCKET = "bucket"
KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
NOWHERE = 1
"""A port on which nothing listens."""


def aim_at(port):
    """Give every client from now on a loopback endpoint and dummy keys, so that none looks for a cloud."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"], f"http://127.0.0.1:{port}")
    os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@contextmanager
def running_object_store(folder):
    """Yields the port of a server that has one bucket."""
    with starting_object_store(folder) as await_port:
        yield await_port()


@contextmanager
def starting_object_store(folder):
    """Yields at once a function that waits for the server, and gives its port."""
    identity = {"name": "tests", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.raftHashicorp -volume.max=40"
    options += " -master.volumeSizeLimitMB=1024 -s3 -s3.port.iceberg=0 -s3.config=s3.json"
    words = [WEED, "server", *options.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with (folder / "server.log").open("w") as output:
        server = subprocess.Popen(words, cwd=folder, stdout=output, stderr=output)

    def takes_an_object(bucket):
        assert server.poll() is None, (folder / "server.log").read_text()
        with suppress(MirrorError):
            # The first creates the bucket. It may get through before the server stalls for 15 s to add volumes.
            return all(bucket.write(key, bytes(1 << 20)) for key in ("first", "second"))

    def await_port():
        aim_at(ports["s3.port"])
        with Bucket(f"s3://{BUCKET}/start") as bucket:
            wait_for(lambda: takes_an_object(bucket), seconds=180)
        aim_at(NOWHERE)
        return ports["s3.port"]

    try:
        yield await_port
    finally:
        server.kill()
        server.wait()


def _free_ports(count):
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Request(NamedTuple):
    method: str
    key: str
    """Below the gateway's `url`."""
    query: str
    headers: set[str]
    body: bytes

    @property
    def kind(self):
        if self.query.startswith("delete") or self.method == "DELETE":
            return "delete"
        if self.method in ("GET", "HEAD"):
            return "list" if "list-type" in self.query else "download"
        return "commit" if self.key == "head.json" else "upload"

    @property
    def step(self):
        """That of the checkpoint which the object belongs to, if any."""
        return int(match[1]) if (match := re.search(r"checkpoints/step-(\d+)", self.key)) else None


class S3Gateway(ThreadingHTTPServer):
    """While it is entered, new clients talk to it. It forwards each request to the real server, unless told otherwise.

    Its other methods go straight to the server.
    """

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port = port
        self.url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        self.requests = []
        self.before = lambda request: None
        """May wait, and may give a status, or a status and a body, with which to answer in the server's place."""
        self.after = lambda request: None
        """The same, once the server has answered."""
        self.bytes_per_second = None
        self._direct = {}
        self._gates = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        aim_at(self.server_port)
        return self

    def __exit__(self, *exc_info):
        aim_at(NOWHERE)
        for gate in self._gates:
            gate.open()
        for bucket in self._direct.values():
            bucket.close()
        self.shutdown()
        self.socket.close()

    def handle_error(self, request, client_address):
        """A client that is killed is no news."""

    def go_down(self):
        self.before = lambda request: 403  # Unlike a 503, the client does not spend seconds on repeating it.

    def come_back(self):
        self.before = self.after = lambda request: None

    def hold(self, matches):
        """Have the requests that match wait for the gate that this returns."""
        gate = Gate(matches)
        self._gates.append(gate)
        self.before = gate.pass_through
        return gate

    def bucket(self, url=None):
        url = url or self.url
        if url not in self._direct:
            aim_at(self.target_port)
            self._direct[url] = Bucket(url)
            self._direct[url].keys_below("none")  # Its client starts now, with these variables.
            aim_at(self.server_port)
        return self._direct[url]

    def head(self, url=None):
        found = read_head(self.bucket(url))
        return found.head if found else None

    def steps(self, url=None):
        head = self.head(url)
        return sorted(stored.step for stored in head.checkpoints.values()) if head else []

    def journal(self):
        return b"".join(read_blob(self.bucket(), piece) for piece in self.head().journal)

    def all_keys(self, url=None):
        return set(self.bucket(url).keys_below(""))

    def named_keys(self, url=None):
        """Those that the head leads to."""
        head = self.head(url)
        stored = list(head.checkpoints.values())
        blobs = [*head.journal, *head.files.values(), *(blob for of in stored for blob in (of.manifest, of.index))]
        blobs += [blob for index in read_indexes(self.bucket(url), stored) for blob in index.files.values()]
        return {"head.json", *(blob.key for blob in blobs)}

    def steps_moved(self, kind, ending=".pkl"):
        """The step of each file of that ending which was uploaded, or downloaded, in order, but for the generators."""
        moved = (each for each in self.requests if each.kind == kind and GENERATORS not in each.key)
        return [each.step for each in moved if each.key.endswith(ending)]


class Gate:
    def __init__(self, matches):
        self._matches = matches
        self._reached, self._opened = threading.Event(), threading.Event()

    def pass_through(self, request):
        if self._matches(request):
            self._reached.set()
            self._opened.wait()

    def await_request(self):
        assert self._reached.wait(60)

    def open(self):
        self._opened.set()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        gateway, size = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        path, _, query = self.path.partition("?")
        key = unquote(path).removeprefix(f"/{gateway.url.removeprefix('s3://')}/")
        request = Request(self.command, key, query, {name.lower() for name in self.headers}, body)
        gateway.requests.append(request._replace(body=b""))
        if gateway.bytes_per_second:
            time.sleep(size / gateway.bytes_per_second)
        instead = gateway.before(request)
        if instead is None:
            status, headers, answer = self._ask_server(body)
            instead = gateway.after(request)
        if instead is not None:
            status, answer = instead if isinstance(instead, tuple) else (instead, b"not now")
            headers = {"ETag": '"made up"'}
        self.send_response_only(status)
        for name, value in {"Content-Length": len(answer), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    def _ask_server(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port, timeout=60)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, kept, response.read()
        finally:
            connection.close()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _forward  # noqa: N815

    def log_message(self, *args):
        pass


def is_file_of(number):
    """Matches the upload of an item of that step's checkpoint."""
    return lambda request: request.kind == "upload" and request.step == number and request.key.endswith(".pkl")


def step(run, model, number, loss):
    """One step of a loop of the user's own, which is saved."""
    model.weights = number
    run.log_metrics({"loss": loss}, number)
    run.checkpoint(number, force=True)


def die(run):
    """Leave the bucket as a kill would. What the run still writes to its folder is undone."""
    shutil.copytree(run.dir, "frozen", ignore=shutil.ignore_patterns(".mirroring"))
    (mirror,) = run._folder.copies
    mirror._commission.close(60)
    mirror._is_open = mirror._is_whole = False
    run.end_run(success=False)
    for path in run.dir.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree("frozen", run.dir, dirs_exist_ok=True)
    shutil.rmtree("frozen")
