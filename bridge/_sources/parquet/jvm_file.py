"""A file whose bytes the driver's JVM fetches, so that pyarrow can decode what only Hadoop or Iceberg can reach.

java/FileSender.java connects to a loopback port that is opened for this one file. The protocol is:

1. The sender sends one secret and Python answers with another, so no other user can inject or receive bytes.
2. Python sends an offset and a length. An offset of -1 asks for the file's size, as 8 bytes.
3. The sender answers in chunks, each preceded by its size. A negative size is followed by an error's text.
"""

from __future__ import annotations

import contextlib
import hmac
import io
import secrets
import socket
import struct
from collections.abc import Callable

import pyarrow as pa

from ..partition_server import HANDSHAKE_SECONDS, SECRET_BYTES, SIZE, receive, receive_into

REQUEST = struct.Struct("!qq")
SIZE_REQUEST = -1
FILE_SIZE = struct.Struct("!q")

# Starts a sender for a URI. It also takes the port, the client's secret and the server's.
StartSender = Callable[[str, int, bytes, bytes], None]


class JvmFile(io.RawIOBase):
    """A file to wrap in `pyarrow.PythonFile`. If its `size` is known, the store is not asked for it."""

    def __init__(self, start_sender: StartSender, uri: str, size: int | None) -> None:
        self._closing = contextlib.ExitStack()
        self._connection = self._closing.enter_context(_connect(start_sender, uri))
        self._position = 0
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file_size()}[whence]
        return self._position

    def read(self, size: int = -1) -> pa.Buffer:
        bytes_left = max(self._file_size() - self._position, 0)
        data = self._request(self._position, bytes_left if size < 0 else min(size, bytes_left))
        self._position += data.size
        return data

    def close(self) -> None:
        self._closing.close()
        super().close()

    def _file_size(self) -> int:
        if self._size is None:
            (self._size,) = FILE_SIZE.unpack(self._request(SIZE_REQUEST, FILE_SIZE.size))
        return self._size

    def _request(self, offset: int, length: int) -> pa.Buffer:
        data = pa.allocate_buffer(length)  # Arrow reuses freed memory, which is faster than fresh pages.
        if length:
            self._connection.sendall(REQUEST.pack(offset, length))
        missing = memoryview(data)
        while missing.nbytes:
            (size,) = SIZE.unpack(receive(self._connection, SIZE.size))
            if size < 0:
                raise OSError(receive(self._connection, -size).to_pybytes().decode().partition("\n")[0])
            receive_into(self._connection, missing[:size])
            missing = missing[size:]
        return data


def _connect(start_sender: StartSender, uri: str) -> socket.socket:
    client_secret = secrets.token_bytes(SECRET_BYTES)
    server_secret = secrets.token_bytes(SECRET_BYTES)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as on_failure:
        listener.settimeout(HANDSHAKE_SECONDS)
        start_sender(uri, listener.getsockname()[1], client_secret, server_secret)
        connection = on_failure.enter_context(listener.accept()[0])
        connection.settimeout(HANDSHAKE_SECONDS)
        if not hmac.compare_digest(receive(connection, SECRET_BYTES).to_pybytes(), client_secret):
            raise ConnectionError("another program connected in place of the driver's JVM")
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.sendall(server_secret)
        on_failure.pop_all()
    return connection
