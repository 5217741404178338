"""The server's socket."""

from typing import Self

import zmq

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.remote.access import MAX_REQUEST_MIB, listening_endpoint
from groot_thor_ros.remote.service import Service

DROP_FACTOR = 16
"""ZeroMQ reads a request whole before we see it. One of this many times the limit only loses its connection."""


class Server:
    """Listens from the start, so that a taken port shows before the weights load. Clients take turns."""

    def __init__(self, host: str, port: int, token: str | None, max_request_mib: int = MAX_REQUEST_MIB) -> None:
        endpoint = listening_endpoint(host, port, token)
        if max_request_mib > 4096:
            raise InputError(f"--max-request-mib may be at most 4096, not {max_request_mib}")
        self._limit = max_request_mib << 20
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.REP)
        socket.ipv6 = "[" in endpoint
        socket.maxmsgsize = DROP_FACTOR * self._limit
        socket.rcvhwm = 1  # A client that does not wait for its answers gets no queue to fill.
        socket.rcvtimeo = 100  # A signal that goes to another thread would not end the wait.
        socket.tcp_keepalive = 1
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}") from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def run(self, service: Service) -> None:
        """Until `service.stopping`."""
        while not service.stopping:
            try:
                request, *others = self._socket.recv_multipart(copy=False)
            except zmq.Again:
                continue
            self._socket.send(self._reply(service, request.buffer, len(others)))
            del request, others

    def close(self) -> None:
        self._context.destroy(linger=500)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reply(self, service: Service, request: memoryview, others: int) -> bytes:
        if others:
            return service.refuse(f"a request is one frame, but this has {others + 1}")
        if len(request) > self._limit:
            return service.refuse(
                f"the request has {len(request) / 2**20:.1f} MiB; the limit is {self._limit >> 20} (--max-request-mib)"
            )
        return service.answer(request)
