"""Moves frames between a socket and py-amqp.

py-amqp reads a frame with three system calls, and its timeouts restart with every heartbeat.
Taking over the socket lets us read and write in bulk, under one deadline.
"""

import select
import socket
import ssl
import struct
from collections import deque

Frame = tuple[int, int, bytes]

_FRAME_START = struct.Struct(">BHI")
_READ_SIZE = 64 * 1024
_READS_AT_ONCE = 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._poll = select.poll()
        self._unparsed = bytearray()
        self.unsent = bytearray()
        self.write = self.unsent.extend
        self.frames: deque[Frame] = deque()

    def transfer(self, timeout: float) -> None:
        """Write and read what we can, waiting up to `timeout` if there is nothing to read."""
        self.send()
        if not self._receive() and timeout > 0:
            self._poll.register(
                self._socket, select.POLLIN | (select.POLLOUT if self.unsent else 0)
            )
            if self._poll.poll(timeout * 1000):
                self.send()
                self._receive()

    def send(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent)]
        except _WOULD_BLOCK:
            pass

    def _receive(self) -> bool:
        received = False
        for _ in range(_READS_AT_ONCE):
            try:
                data = self._socket.recv(_READ_SIZE)
            except _WOULD_BLOCK:
                break
            if not data:
                if received:
                    break  # Its last frames say why it closed.
                raise ConnectionResetError("the broker closed the connection")
            self._unparsed += data
            received = True
            if len(data) < 1000:
                break
        if received:
            self._split_frames()
        return received

    def _split_frames(self) -> None:
        data, position = bytes(self._unparsed), 0
        while position + 8 <= len(data):
            kind, channel, size = _FRAME_START.unpack_from(data, position)
            end = position + 7 + size
            if end >= len(data):
                break
            self.frames.append((kind, channel, data[position + 7 : end]))
            position = end + 1
        del self._unparsed[:position]
