"""A TCP port forwarder, as a NAT gateway or a container's published port is."""

import contextlib
import socket
import socketserver
import threading


def _host_and_port(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)


def _copy(source: socket.socket, sink: socket.socket, seen: bytearray) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            seen.extend(chunk)
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Forwarder(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: str, target: str):
        super().__init__(_host_and_port(address), socketserver.BaseRequestHandler)
        self.address = address
        self.requests, self.responses = bytearray(), bytearray()
        self._target = _host_and_port(target)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request: socket.socket, client_address: object) -> None:
        with contextlib.suppress(OSError), socket.create_connection(self._target) as node:
            back = threading.Thread(target=_copy, args=[node, request, self.responses], daemon=True)
            back.start()
            _copy(request, node, self.requests)
            back.join()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
