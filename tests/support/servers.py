"""Real MLflow and TensorBoard servers on loopback, and a gateway to MLflow that fails on demand."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from . import wait_for


@contextmanager
def running_mlflow_server(folder):
    """Yields the server's URI."""
    arguments = "mlflow server --backend-store-uri sqlite:///mlflow.db --workers 1"
    with _running(arguments, folder, health_path="/health") as port:
        yield f"http://127.0.0.1:{port}"


@contextmanager
def running_tensorboard(log_dir, load_fast):
    """Yields a function that gets JSON from the server, or posts a query to it."""

    def ask(path, query=None):
        status, answer = _request(port, "POST" if query else "GET", path, query and json.dumps(query))
        assert status == 200, Path("server.log").read_text()
        return json.loads(answer)

    with _running(f"tensorboard.main --logdir {log_dir} --load_fast {load_fast}", Path(), "/data/runs") as port:
        yield ask


@contextmanager
def _running(module_and_arguments, folder, health_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", *module_and_arguments.split(), "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_up():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return _request(port, "GET", health_path)[0] == 200

    try:
        wait_for(is_up, seconds=180)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _request(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Gateway(ThreadingHTTPServer):
    """Forwards each request to the real server, unless told otherwise."""

    def __init__(self, server_uri):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.target_port = urlsplit(server_uri).port
        self.requests = []
        self.status = None
        """Answer everything with this status."""
        self.refuse = None
        """Reject for good each request whose body holds these bytes."""
        self.lose_answers = []
        """Forward the next request to each of these endpoints, but answer 502."""
        self.thawed = threading.Event()
        """Requests hang while this is cleared."""
        self.thawed.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.thawed.set()
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    def _forward(self):
        gateway = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        endpoint = self.path.split("?")[0].rsplit("/mlflow/")[-1]
        gateway.requests.append((endpoint, body, self.headers.get("Authorization")))
        gateway.thawed.wait()
        if gateway.status:
            status, answer = gateway.status, b"unavailable"
        elif gateway.refuse and gateway.refuse in body:
            status, answer = 400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE", "message": "no"}).encode()
        else:
            status, answer = _request(gateway.target_port, self.command, self.path, body)
            if endpoint in gateway.lose_answers:
                gateway.lose_answers.remove(endpoint)
                status, answer = 502, b"lost"
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = _forward  # noqa: N815

    def log_message(self, *args):
        pass
