"""Where tasks on the driver's machine leave their partitions, around the driver's JVM. java/Delivery.java sends.

It listens on loopback, for one conversion. A sender greets with one secret and is answered with another, so no other
user can feed rows or be given them. Then come its partition and attempt, each message after its size, and a size of 0.
The inbox gives a receipt, so a task that succeeded has delivered everything. Only the attempt that Spark names as
the winner is ever read. Messages wait in memory or, past a budget, in a file without a name, so not even a killed
process leaves anything behind.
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
GREETING_SECONDS = 60
SENDER = struct.Struct("!iq")  # partition and attempt
SIZE = struct.Struct("!i")


class Inbox:
    def __init__(self) -> None:
        self.greeting = secrets.token_bytes(SECRET_BYTES)
        self.answer = secrets.token_bytes(SECRET_BYTES)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._delivered: dict[int, dict[int, _AttemptBuffer]] = {}  # by partition, then by attempt
        self._taken = -1  # the last partition that was read
        self._receivers: dict[socket.socket, threading.Thread] = {}
        self._budget = _Budget()
        self._closed = False
        self._failure: OSError | None = None
        self._acceptor = threading.Thread(target=self._accept, name="tensorspan-inbox", daemon=True)
        self._acceptor.start()

    def take(self, partition: int, attempt: int) -> Iterator[pa.Buffer]:
        """The messages of that attempt. Take partitions in order."""
        with self._lock:
            self._taken = partition
            attempts = self._delivered.pop(partition)
        try:
            yield from attempts[attempt].messages()
        finally:
            for parcel in attempts.values():
                parcel.discard()

    def raise_own_failure(self) -> None:
        """A task that fails because the inbox couldn't keep its rows only learns of a closed connection."""
        if self._failure is not None:
            raise ConversionError(
                f"a partition can't wait in {tempfile.gettempdir()} until it is read: {self._failure}.\n"
                "Free some space, set TMPDIR to a larger disk, or make the partitions smaller with df.repartition(n)."
            )

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):  # closing a socket doesn't wake a thread that waits on it
            socket.create_connection(("127.0.0.1", self.port), GREETING_SECONDS).close()
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            receivers = dict(self._receivers)
        for connection, thread in receivers.items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
        for attempts in self._delivered.values():
            for parcel in attempts.values():
                parcel.discard()

    def _accept(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):  # the sender takes the way through the driver's JVM
                connection, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve, args=[connection], name="tensorspan-inbox", daemon=True)
                with self._lock:
                    self._receivers[connection] = thread
                thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(GREETING_SECONDS)
            if hmac.compare_digest(_receive(connection, SECRET_BYTES).to_pybytes(), self.greeting):
                connection.settimeout(None)
                connection.sendall(self.answer)
                self._receive_parcel(connection)
        except (ConnectionError, TimeoutError):
            pass  # the attempt failed or was cancelled, which Spark deals with
        except OSError as error:
            self._failure = error
        finally:
            connection.close()
            with self._lock:
                del self._receivers[connection]

    def _receive_parcel(self, connection: socket.socket) -> None:
        partition, attempt = SENDER.unpack(_receive(connection, SENDER.size))
        parcel = _AttemptBuffer(self._budget)
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(parcel.discard)
            while size := SIZE.unpack(_receive(connection, SIZE.size))[0]:
                parcel.add(_receive(connection, size))
            with self._lock:
                if partition > self._taken:  # else it is a speculated attempt that lost
                    self._delivered.setdefault(partition, {})[attempt] = parcel
                    unless_kept.pop_all()
        connection.sendall(b"\0")


def _receive(connection: socket.socket, size: int) -> pa.Buffer:
    whole = missing = transient_buffer(size)
    while missing.nbytes:
        received = connection.recv_into(missing, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionResetError("the sender stopped")
        missing = missing[received:]
    return pa.py_buffer(whole)


class _Budget:
    """The bytes that all parcels together may still keep in memory."""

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
    """One attempt's messages."""

    def __init__(self, budget: _Budget) -> None:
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
            with contextlib.suppress(OSError):  # a full disk refuses the last bytes again
                self._file.close()

    def _next(self) -> pa.Buffer:
        entry = self._waiting.popleft()
        if not isinstance(entry, int):
            self._budget.release(entry.size)
            return entry
        assert self._file is not None
        return pa.py_buffer(self._file.read(entry))
