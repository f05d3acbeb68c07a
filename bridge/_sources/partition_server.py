"""A loopback server to which tasks on the driver's machine send their partitions, bypassing the driver's JVM.

It lives for one conversion, and java/PartitionSender.java is its client. The protocol is:

1. The sender sends one secret and the server answers with another, so no other user can inject or receive rows.
2. The sender sends its partition and attempt numbers, each message preceded by its size, and then a size of 0.
3. The server acknowledges with one byte, so a task that succeeded has delivered everything.

Only the attempt that Spark accepted is ever read. Messages wait in memory or, beyond a budget, in an unnamed temporary
file, so that even a killed process leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from .._base.errors import ConversionError
from .._base.memory import transient_buffer

MEMORY_BYTES = 256 << 20
SECRET_BYTES = 32
HANDSHAKE_SECONDS = 60
HEADER = struct.Struct("!iq")  # partition and attempt
SIZE = struct.Struct("!i")


class PartitionServer:
    def __init__(self) -> None:
        self.client_secret = secrets.token_bytes(SECRET_BYTES)
        self.server_secret = secrets.token_bytes(SECRET_BYTES)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._received: dict[int, dict[int, _AttemptBuffer]] = {}  # by partition, then by attempt
        self._last_read = -1  # the last partition that was read
        self._receivers: dict[socket.socket, threading.Thread] = {}
        self._budget = _MemoryBudget()
        self._closed = False
        self._failure: OSError | None = None
        self._acceptor = threading.Thread(target=self._accept, name="tensorspan-server", daemon=True)
        self._acceptor.start()

    def take(self, partition: int, attempt: int) -> Iterator[pa.Buffer]:
        """Yield the messages of one attempt, and discard the partition's other attempts. Take partitions in order."""
        with self._lock:
            self._last_read = partition
            attempts = self._received.pop(partition)
        try:
            yield from attempts[attempt].messages()
        finally:
            for buffer in attempts.values():
                buffer.discard()

    def raise_if_spill_failed(self) -> None:
        """Raise `ConversionError` if the server couldn't store a partition. The task sees only a closed connection."""
        if self._failure is not None:
            raise ConversionError(
                f"a partition can't wait in {tempfile.gettempdir()} until it is read: {self._failure}.\n"
                "Free some space, set TMPDIR to a larger disk, or make the partitions smaller with df.repartition(n)."
            )

    def close(self) -> None:
        self._closed = True
        # Closing a socket doesn't wake a thread that is blocked in `accept`, but a connection does.
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port), HANDSHAKE_SECONDS).close()
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            receivers = dict(self._receivers)
        for connection, thread in receivers.items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
        for attempts in self._received.values():
            for buffer in attempts.values():
                buffer.discard()

    def _accept(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):  # A sender that can't connect goes through the driver's JVM.
                connection, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve, args=[connection], name="tensorspan-server", daemon=True)
                with self._lock:
                    self._receivers[connection] = thread
                thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(HANDSHAKE_SECONDS)
            if hmac.compare_digest(receive(connection, SECRET_BYTES).to_pybytes(), self.client_secret):
                connection.settimeout(None)
                connection.sendall(self.server_secret)
                self._receive_partition(connection)
        except (ConnectionError, TimeoutError):
            pass  # The attempt failed or was cancelled, and Spark handles that.
        except OSError as error:
            self._failure = error
        finally:
            connection.close()
            with self._lock:
                del self._receivers[connection]

    def _receive_partition(self, connection: socket.socket) -> None:
        partition, attempt = HEADER.unpack(receive(connection, HEADER.size))
        buffer = _AttemptBuffer(self._budget)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(buffer.discard)
            while size := SIZE.unpack(receive(connection, SIZE.size))[0]:
                buffer.add(receive(connection, size))
            with self._lock:
                if partition > self._last_read:  # Otherwise this is a speculative attempt that lost.
                    self._received.setdefault(partition, {})[attempt] = buffer
                    cleanup.pop_all()
        connection.sendall(b"\0")


def receive(connection: socket.socket, size: int) -> pa.Buffer:
    """Read exactly `size` bytes from the connection."""
    whole = transient_buffer(size)
    receive_into(connection, whole)
    return pa.py_buffer(whole)


def receive_into(connection: socket.socket, missing: memoryview) -> None:
    while missing.nbytes:
        received = connection.recv_into(missing, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionResetError("the sender stopped")
        missing = missing[received:]


class _MemoryBudget:
    """Counts the bytes that all attempts together may still keep in memory."""

    def __init__(self) -> None:
        self._left = MEMORY_BYTES
        self._lock = threading.Lock()

    def claim(self, size: int) -> bool:
        with self._lock:
            granted = size <= self._left
            if granted:
                self._left -= size
        return granted

    def release(self, size: int) -> None:
        with self._lock:
            self._left += size


class _AttemptBuffer:
    """The messages of one task attempt. They stay in memory while the budget lasts, and otherwise spill to a file."""

    def __init__(self, budget: _MemoryBudget) -> None:
        self._budget = budget
        self._waiting: deque[pa.Buffer | int] = deque()  # a message, or the size of the next one in the file
        self._file: IO[bytes] | None = None

    def add(self, message: pa.Buffer) -> None:
        if self._budget.claim(message.size):
            self._waiting.append(message)
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  # `discard` closes it
        self._file.write(message)
        self._file.flush()
        self._waiting.append(message.size)

    def messages(self) -> Iterator[pa.Buffer]:
        if self._file:
            self._file.seek(0)
        while self._waiting:
            yield self._next()

    def discard(self) -> None:
        self._budget.release(sum(entry.size for entry in self._waiting if not isinstance(entry, int)))
        self._waiting.clear()
        if self._file:
            with contextlib.suppress(OSError):  # On a full disk, flushing the last bytes fails again.
                self._file.close()

    def _next(self) -> pa.Buffer:
        entry = self._waiting.popleft()
        if not isinstance(entry, int):
            self._budget.release(entry.size)
            return entry
        assert self._file is not None
        return pa.py_buffer(self._file.read(entry))
