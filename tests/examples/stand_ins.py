"""Servers on loopback for the manual's examples to call."""

import json
import os
import runpy
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from unittest import mock

import pytest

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


@contextmanager
def agent_libraries():
    """Skips without them, and keeps their tracing off."""
    with mock.patch.dict(os.environ, NO_TELEMETRY):
        for name in ("langchain_openai", "langgraph.graph", "mcp", "pydantic_ai.models.openai"):
            pytest.importorskip(name)
        yield


def chunk_of(word):
    choice = {"index": 0, "delta": {"role": "assistant", "content": word}}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "writer"}
    return f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n".encode()


class StallingModel(BaseHTTPRequestHandler):
    """Streams the start of a chat completion, and then is quiet until the client hangs up."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with suppress(ConnectionError):
            if request.get("stream"):
                head = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
                self.wfile.write(head + chunk_of("Once") + chunk_of(" upon"))
            self.rfile.read()
        self.server.hung_up.release()


@contextmanager
def stalling_model():
    """A server with a `url`, and a semaphore `hung_up` that counts the clients who have left."""

    def serve():  # `serve_forever` polls, which would hold virtual time back
        while not ended.is_set():
            connection, address = server.get_request()
            connections.append(connection)
            server.process_request(connection, address)

    with ThreadingTCPServer(("127.0.0.1", 0), StallingModel) as server:
        server.daemon_threads = True
        server.url = f"http://127.0.0.1:{server.server_address[1]}/v1"
        server.hung_up, ended = threading.Semaphore(0), threading.Event()
        connections = []
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield server
        finally:
            ended.set()
            socket.create_connection(server.server_address).close()
            thread.join()
            for connection in connections:  # or a client that was not stopped would hang the exit
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
