"""As much of Kubernetes's API as the real `kubectl exec` needs. The pod's commands run on this machine."""

import base64
import hashlib
import json
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

POD = "/api/v1/namespaces/serving/pods/llm-0"
PODS = {"name": "pods", "singularName": "pod", "namespaced": True, "kind": "Pod", "verbs": ["get"]}
DOCUMENTS = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [PODS]},
    POD: {
        "kind": "Pod",
        "apiVersion": "v1",
        "metadata": {"name": "llm-0", "namespace": "serving"},
        "spec": {"containers": [{"name": "proxy"}, {"name": "engine"}]},
        "status": {"phase": "Running"},
    },
}
STDIN, STDOUT, STDERR, STATUS, CLOSE = 0, 1, 2, 3, 255  # the streams of v5.channel.k8s.io
BINARY, END, PING, PONG = 2, 8, 9, 10  # WebSocket's kinds of frame


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == f"{POD}/exec":
            self.server.execs.append(query := parse_qs(url.query, keep_blank_values=True))
            return self.execute(query["command"])
        body = json.dumps(DOCUMENTS.get(url.path, {})).encode()
        self.send_response(200 if url.path in DOCUMENTS else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body)

    def execute(self, command):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        self.end_headers()
        self.close_connection, self.sending = True, threading.Lock()
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, **pipes, bufsize=0, env=self.server.env) as process:
            threading.Thread(target=self.feed, args=(process.stdin,), daemon=True).start()
            errors = threading.Thread(target=self.relay, args=(process.stderr, STDERR))
            errors.start()
            self.relay(process.stdout, STDOUT)
            errors.join()
        causes = {"causes": [{"reason": "ExitCode", "message": str(process.returncode)}]}
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": causes}
        self.frame(
            bytes([STATUS]) + json.dumps(failure if process.returncode else {"status": "Success"}).encode()
        )
        self.frame(struct.pack(">H", 1000), END)

    def frame(self, data, kind=BINARY):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack(">BH", 126, len(data))
        with self.sending, suppress(OSError, ValueError):
            self.wfile.write(bytes([0x80 | kind]) + size + data)

    def relay(self, pipe, stream):
        while data := pipe.read(1 << 15):
            self.frame(bytes([stream]) + data)

    def feed(self, stdin):
        message = b""
        with suppress(OSError, ValueError), stdin:
            while True:
                first, size = self.rfile.read(2)
                size &= 0x7F
                size = int.from_bytes(self.rfile.read({126: 2, 127: 8}[size])) if size > 125 else size
                mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
                data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
                if first & 0xF == PING:
                    self.frame(data, PONG)
                    continue
                message += data
                if first & 0x80:
                    if first & 0xF == END or message[0] == CLOSE:
                        return
                    stdin.write(message[1:])
                    message = b""


@contextmanager
def cluster(kubeconfig, env):
    """Yields the queries of the `exec`s that it gets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.env, server.execs = env, []
        config = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        }
        kubeconfig.write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config})
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.execs
        finally:
            server.shutdown()
