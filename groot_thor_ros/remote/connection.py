"""The client's socket: one request at a time, which ends in an answer or in an error that names the cause."""

import time
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from groot_thor_ros.core.errors import BackendError, InputError
from groot_thor_ros.remote.access import resolve, split_address
from groot_thor_ros.remote.wire import Writer, unpack

MAX_REPLY_BYTES = 16 << 20
SILENCE_MS = 3000
"""ZeroMQ answers heartbeats on a thread of its own, so a busy server still does. A pulled cable does not."""
_WAKE_MS = 20
_COPIED_BYTES = 1 << 20
"""A smaller request is quicker to copy than to lend to ZeroMQ."""


class Refused(BackendError):
    """The server answered with an error."""

    def __init__(self, address: str, reason: object) -> None:
        self.reason = " ".join(str(reason)[:1000].split())
        super().__init__(f"the server {address} answered: {self.reason}")


class Unreachable(BackendError):
    """Nothing took the connection."""


class Connection:
    """ZeroMQ may not reconnect by itself: the caller has to know, as another policy may be listening by then."""

    def __init__(self, address: str, token: str | None) -> None:
        self.address, self.writer = address, Writer()
        self.abandoned = False
        """Any thread may set this, to end the wait of the call in progress."""
        self._host, self._port = split_address(address)
        self._credentials = {"api_token": token} if token else {}
        self._context: zmq.Context | None = None

    def is_open(self) -> bool:
        """Whether the next call goes to the server that answered the last one."""
        if self._context and self._losses.poll(0):
            self.close()
        return self._context is not None

    def open(self) -> None:
        self.close()
        endpoint = resolve(self._host, self._port)
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.REQ)
        socket.ipv6 = "[" in endpoint
        socket.linger, socket.reconnect_ivl, socket.maxmsgsize = 0, -1, MAX_REPLY_BYTES
        socket.copy_threshold = _COPIED_BYTES
        socket.heartbeat_ivl = SILENCE_MS // 4
        socket.heartbeat_timeout = socket.connect_timeout = socket.handshake_ivl = SILENCE_MS
        self._losses = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._losses.linger = 0
        self._poller = zmq.Poller()
        for each in (socket, self._losses):
            self._poller.register(each, zmq.POLLIN)
        socket.connect(endpoint)

    def call(self, endpoint: str, data: dict[str, Any] | None, timeout: float) -> Any:
        """Any failure but `Refused` closes the connection, so that a late answer can never pass for a later one."""
        request = self.writer.write({"endpoint": endpoint, **({"data": data} if data else {}), **self._credentials})
        try:
            reply = unpack(self._exchange(request, timeout))[0]
        except BaseException as error:
            self.close()
            if isinstance(error, InputError):
                raise BackendError(f"the answer of {self.address} is not that of a GR00T server: {error}") from None
            raise
        if isinstance(reply, dict) and "error" in reply:
            raise Refused(self.address, reply["error"])
        return reply

    def close(self) -> None:
        context, self._context = self._context, None
        if context:
            self._socket.disable_monitor()
            context.destroy(linger=0)

    def _exchange(self, request: memoryview, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        with suppress(zmq.Again):  # The connection has gone already, as the wait will find.
            self._socket.send(request, zmq.DONTWAIT, copy=False)
        while self._socket not in (ready := dict(self._poller.poll(_WAKE_MS))):
            if ready and recv_monitor_message(self._losses)["event"] == zmq.EVENT_CLOSED:
                raise Unreachable(f"cannot connect to {self.address}: is the server running, and listening there?")
            if ready:
                raise BackendError(f"the connection to the server {self.address} was lost")
            if self.abandoned:
                raise BackendError(f"gave up waiting for the server {self.address}")
            if time.monotonic() > deadline:
                raise BackendError(f"the server {self.address} has not answered within {timeout:g} s")
        return self._socket.recv_multipart()[0]
