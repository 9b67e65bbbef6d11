"""A judge that fails as it is told, and a sandbox server, both on this machine."""

import contextlib
import json
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from megatron_grpo.runtime.sandbox.process import Sandbox


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        said = json.loads(messages[1]["content"])["response"] if len(messages) > 1 else ""
        server.seen.append((time.monotonic(), said))

        fault = server.fault(said)
        if fault == "stall":
            server.closing.wait()
        if fault in ("stall", "reset"):
            return
        status, headers = fault if isinstance(fault, tuple) else (fault or 200, {})
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        content = "Great!" if said == "unreadable" else json.dumps({"score": grade(said)})
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]}).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def grade(text):
    return zlib.crc32(text.encode()) % 11


@contextlib.contextmanager
def judge_server(port=0):
    """Its `fault` maps a response to a status, a status with headers, `stall`, `reset` or None."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.seen = []
        server.fault = lambda said: None
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def judge_settings(url, **kwargs):
    return [{"function": "judge", "kwargs": {"base_url": url, "model": "grader", "rubric": "Be fair.", **kwargs}}]


class _RunCode(BaseHTTPRequestHandler):
    """The fields of SandboxFusion's `run_code`."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, stdout, stderr = Sandbox("none").run(asked["code"], asked["stdin"])
        result = {"status": "Finished", "return_code": status, "stdout": stdout, "stderr": stderr}
        self.send_response(200 if (self.path, asked["language"]) == ("/run_code", "python") else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "Failed" if status else "Success", "run_result": result}).encode())


@contextlib.contextmanager
def sandbox_server(port=0):
    with _Server(("127.0.0.1", port), _RunCode) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
