"""The DDS domain of this process of pytest. Tests that shared one would hear each other's nodes and clocks."""

import os
import socket
from contextlib import suppress

_DOMAINS = 100
"""From 1 on. Domain 0 is that of a user's own nodes, and the ports of those above 101 are Linux's ephemeral ones."""


def claim_domain(claim):
    """One that no other test on this machine has. It is held while the Unix socket `claim` is open."""
    for attempt in range(_DOMAINS):
        domain = 1 + (os.getpid() + attempt) % _DOMAINS
        with suppress(OSError):
            claim.bind(f"\0groot_thor_ros test domain {domain}")
            return domain
    raise RuntimeError("other tests hold every DDS domain")


_claim = socket.socket(socket.AF_UNIX)
DOMAIN = claim_domain(_claim)
