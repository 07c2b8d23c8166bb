"""A TCP proxy on loopback that can cut or stall everything that passes through it."""

import socket
import threading
from contextlib import contextmanager, suppress


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        _end(self._listener)
        self.cut()

    def cut(self):
        for connection in list(self._sockets):
            _end(connection)

    @contextmanager
    def stalled(self):
        """What is in flight arrives afterwards, even if its sender has given up by then."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        target = ("127.0.0.1", self.target_port)
        with suppress(OSError), client, socket.create_connection(target) as server:
            self._sockets |= {client, server}
            replies = threading.Thread(target=self._pump, args=[server, client], daemon=True)
            replies.start()
            self._pump(client, server)
            replies.join()
            self._sockets -= {client, server}

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and self._flowing.wait():
                sink.sendall(data)
        self._flowing.wait()
        _end(source)
        _end(sink)


def _end(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
