"""Calls to a server, over a connection that is made again when it is lost, but only to the same policy."""

import time
from dataclasses import dataclass
from typing import Any

from groot_thor_ros.core.errors import BackendError, InputError
from groot_thor_ros.core.files import Fields
from groot_thor_ros.core.server import ServerSettings
from groot_thor_ros.remote.access import TOKEN_VARIABLE, read_token
from groot_thor_ros.remote.connection import Connection, Refused, Unreachable
from groot_thor_ros.remote.description import Configs, read_configs
from groot_thor_ros.remote.wire import Writer

START_WAIT = 3.0
"""Seconds that a server started together with its client may take to listen."""
BUSY_WAIT = 300.0
"""Seconds that a server may take to prepare for cameras of a new size."""


@dataclass(frozen=True)
class Identity:
    configs: Configs
    description: dict[str, Any]
    """Empty for NVIDIA's server."""

    def differences(self, other: "Identity") -> list[str]:
        ours, theirs = ({"modality configs": each.configs, **each.description} for each in (self, other))
        return [name for name in ours if ours[name] != theirs.get(name)]


class Client:
    def __init__(self, address: str, settings: ServerSettings) -> None:
        self.address = address
        self._connection = Connection(address, read_token(settings.token_file))
        deadline = time.monotonic() + min(START_WAIT, settings.timeout)
        while True:
            try:
                self.identity = self._greet(settings.timeout)
                return
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def call(self, endpoint: str, data: dict[str, Any], timeout: float) -> Any:
        """A request that is lost is not sent again: by then its observation would be old."""
        self._connection.abandoned = False
        if not self._connection.is_open():
            try:
                changes = self.identity.differences(self._greet(timeout))
            except InputError as error:
                raise BackendError(str(error)) from None
            if changes:
                self.close()
                raise BackendError(
                    f"the server {self.address} now runs another policy, which differs in {', '.join(changes)}: "
                    "start the earlier one again, or load the policy afresh (for the node: cleanup, then configure)"
                )
        return self._connection.call(endpoint, data, timeout)

    def abandon(self) -> None:
        self._connection.abandoned = True

    def close(self) -> None:
        self._connection.close()

    def _greet(self, timeout: float) -> Identity:
        connection = self._connection
        connection.open()
        try:
            reply = connection.call("get_modality_config", None, timeout)
            configs, encodings = read_configs(Fields(reply, f"the modality configs of {self.address}"))
            connection.writer = Writer(*encodings[:1])
            # NVIDIA's server marks one encoding, and would log a traceback for an endpoint that it lacks.
            return Identity(configs, self._describe(timeout) if len(encodings) > 1 else {})
        except BaseException as error:
            self.close()
            if isinstance(error, Refused) and "token" in error.reason:
                raise InputError(
                    f"the server {self.address} wants another API token: "
                    f"set {TOKEN_VARIABLE}, or give `server: {{token_file: FILE}}` in the robot file"
                ) from None
            raise

    def _describe(self, timeout: float) -> dict[str, Any]:
        try:
            reply = self._connection.call("describe", None, timeout)
        except Refused:
            return {}
        return reply if isinstance(reply, dict) and "version" in reply else {}
