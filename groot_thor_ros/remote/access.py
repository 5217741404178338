"""Addresses, API tokens and the size of a request. No message of this module repeats a token."""

import ipaddress
import os
import re
import socket
from pathlib import Path

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import read_text, user_path

DEFAULT_PORT = 5555
TOKEN_VARIABLE = "GROOT_THOR_API_TOKEN"
MAX_TOKEN_BYTES = 4096
MAX_REQUEST_MIB = 64
_ADDRESS = re.compile(r"tcp://(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[\da-f:.]+)\])(?::(?P<port>\d{1,5}))?/?", re.I | re.A)


def read_token(path: Path | None = None) -> str | None:
    """From the file if one is named, else from the environment."""
    if path is None:
        return os.environ.get(TOKEN_VARIABLE, "").strip() or None
    token = read_text(user_path(path), MAX_TOKEN_BYTES).strip()
    if len(token.splitlines()) != 1 or not token.isprintable():
        raise InputError(f"{path} must hold the API token, on one line, and nothing else")
    return token


def split_address(address: str) -> tuple[str, int]:
    """The host and port of a server."""
    found = _ADDRESS.fullmatch(address.strip())
    if not found or not 0 < (port := int(found["port"] or DEFAULT_PORT)) < 1 << 16:
        given = f"; a token goes in {TOKEN_VARIABLE} or a file" if re.search("[@?#]", address) else f", not '{address}'"
        raise InputError(f"a server's address is tcp://HOST:PORT{given}")
    return found["name"] or found["ipv6"], port


def resolve(host: str, port: int) -> str:
    """The endpoint for ZeroMQ. IPv4 comes first, as NVIDIA's server listens on nothing else."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"there is no host named '{host}'") from None
    family, *_, (ip, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return f"tcp://{ip}:{port}" if family == socket.AF_INET else f"tcp://[{ip}]:{port}"


def listening_endpoint(host: str, port: int, token: str | None) -> str:
    """Refuses to let other machines in without a token."""
    host = {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(host.lower(), host.strip("[]"))
    if not 0 <= port < 1 << 16:
        raise InputError(f"the port must be from 0 to 65535, not {port}")
    if not token and not _is_loopback(host):
        raise InputError(
            f"'{host}' is not a loopback address, so the server needs an API token: "
            f"give --api-token-file, or set {TOKEN_VARIABLE}"
        )
    return resolve(host, port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
