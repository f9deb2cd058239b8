"""Lets the Java scenarios take nodes down: POST /kill/NODE, /stop/NODE or /heal."""

import contextlib
import threading
import traceback
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

from harness.cluster import Cluster
from harness.ports import loopback


@contextlib.contextmanager
def control_endpoint(cluster: Cluster) -> Iterator[str]:
    actions = {"kill": cluster.kill, "stop": cluster.stop, "heal": cluster.heal}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            action, *nodes = self.path.strip("/").split("/")
            try:
                actions[action](*map(int, nodes))
            except Exception:
                traceback.print_exc()
                self.send_error(500)
            else:
                self.send_response(204)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{loopback(server.server_port)}"
        finally:
            server.shutdown()
