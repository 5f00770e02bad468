"""Servers on loopback for the manual's examples to call."""

import json
import runpy
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"

slow_services = runpy.run_path(str(EXAMPLES / "quickstart.py"))["slow_services"]


@contextmanager
def silent_port():
    """One that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "no_proxy": "*",
}


class StallingModel(BaseHTTPRequestHandler):
    """Streams the start of a chat completion, and then is quiet until the client hangs up."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.release()
        with suppress(ConnectionError):
            if request.get("stream"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
                for word in ("Once", " upon"):
                    choice = {"index": 0, "delta": {"role": "assistant", "content": word}}
                    chunk = {"id": "1", "created": 1, "model": "stand-in", "choices": [choice]}
                    chunk["object"] = "chat.completion.chunk"
                    self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.rfile.read()
        self.server.hung_up.release()


@contextmanager
def stalling_model():
    """A server with a `url`. Its semaphores `asked` and `hung_up` count the requests."""
    with ThreadingTCPServer(("127.0.0.1", 0), StallingModel) as server:
        server.daemon_threads = True
        server.url = f"http://127.0.0.1:{server.server_address[1]}/v1"
        server.asked, server.hung_up = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
