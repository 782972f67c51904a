"""Servers and subprocesses on the loopback interface, for the distributed tests."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

LOOPBACK_ADDRESS = "127.0.0.1"


def find_free_port():
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as server_socket:
        return server_socket.getsockname()[1]


def wait_until(condition, timeout_seconds=90):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (return_value := condition()):
        assert time.monotonic() < deadline, f"{condition!r} timed out after {timeout_seconds} s"
        time.sleep(0.01)
    return return_value


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex((LOOPBACK_ADDRESS, port)) == 0


@contextmanager
def run_module(module, *arguments, env=None, **options):
    """Run `python -m module` in a subprocess, and kill it and its children on exit."""
    options = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL) | options
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | (env or {}), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()


class FaultInjectingProxy(ThreadingHTTPServer):
    """Forwards GET and HEAD requests to `upstream_port`, or injects a fault.

    Attributes:
        select_fault: Maps a request's path to None, to an HTTP status, or to "disconnect" (no
            response), "truncate" (half of the body) or "expired" (S3's expired token response).
        requests: The path, the Range header and the fault of each request.
        authorization_headers: The distinct Authorization headers of the requests.
    """

    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__((LOOPBACK_ADDRESS, 0), _ProxyHandler)
        self.upstream_port = upstream_port
        self.requests, self.authorization_headers = [], set()
        self.disable_faults()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def disable_faults(self):
        self.select_fault = lambda _: None


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.select_fault(self.path)
        self.server.requests.append((self.path, self.headers["Range"], fault))
        self.server.authorization_headers.add(self.headers["Authorization"])
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "expired":
            self.send_response(400)
            self.end_headers()
            return self.wfile.write(b"<Error><Code>ExpiredToken</Code></Error>")
        if fault == "disconnect":
            return
        connection = http.client.HTTPConnection(LOOPBACK_ADDRESS, self.server.upstream_port)
        connection.request(self.command, self.path, headers=dict(self.headers))
        with connection.getresponse() as response:
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            body = response.read()
        connection.close()
        self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
