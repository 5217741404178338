"""Fast DDS settings under which full-size images arrive. With its defaults, over half of them are lost."""

import os
from pathlib import Path

from groot_thor_ros.share import share_folder

PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"
SOCKET_LIMIT = Path("/proc/sys/net/core/rmem_max")
ENOUGH_BYTES = 4 << 20

_USERS_SETTINGS = (PROFILE, "FASTDDS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS")


def profile(name: str) -> str:
    return str(share_folder() / "config" / "dds" / f"{name}.xml")


def has_large_sockets() -> bool:
    return SOCKET_LIMIT.exists() and int(SOCKET_LIMIT.read_text()) >= ENOUGH_BYTES


def environment() -> dict[str, str]:
    """To be set before `rclpy.init` in a process that receives images. Empty if the user has set DDS up."""
    if any(map(os.environ.get, _USERS_SETTINGS)) or Path("DEFAULT_FASTRTPS_PROFILES.xml").exists():
        return {}
    return {PROFILE: profile("large_socket" if has_large_sockets() else "shared_memory")}


def camera_environment() -> dict[str, str]:
    """What a camera's process needs, if the receiver uses `environment`."""
    return {} if has_large_sockets() else {PROFILE: profile("shared_memory")}


def advice() -> str | None:
    """What the user has to do for images to arrive, where the receiver cannot see to it alone."""
    if has_large_sockets():
        return None
    return (
        "Linux allows only small socket buffers here, so large images may be lost. Run "
        f"`sudo sysctl -w net.core.rmem_max=67108864`, or start the cameras with {PROFILE}={profile('shared_memory')}"
    )


def isolate() -> None:
    """Keep this process and its children on loopback, whatever the user has set up for a real robot."""
    for name in (*_USERS_SETTINGS, "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "CYCLONEDDS_URI"):
        os.environ.pop(name, None)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
