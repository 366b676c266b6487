"""Chooses Monarch's settings, which Monarch reads from the environment as it starts."""

import os

# Each of these gives up on a peer that is silent for that long, and a mesh or a worker fails with it.
_SILENCE_TIMEOUTS = (
    "HYPERACTOR_MESSAGE_DELIVERY_TIMEOUT",
    "HYPERACTOR_CHANNEL_RECONNECT_TIMEOUT",
    "HYPERACTOR_MESH_GET_PROC_STATE_MAX_IDLE",
    "HYPERACTOR_MESH_GET_ACTOR_STATE_MAX_IDLE",
    "HYPERACTOR_MESH_SUPERVISION_WATCHDOG_TIMEOUT",
)
# Each is 30 s by default, which a cold start from shared storage can pass.
_SPAWN_TIMEOUTS = (
    "HYPERACTOR_HOST_SPAWN_READY_TIMEOUT",
    "HYPERACTOR_MESH_PROC_SPAWN_MAX_IDLE",
    "HYPERACTOR_MESH_ACTOR_SPAWN_MAX_IDLE",
)
SPAWN_SECONDS = 120
_MARGIN_SECONDS = 1800
# The path of a Unix socket has at most 107 bytes, and half are kept for what follows this folder.
_MAX_SOCKET_FOLDER_BYTES = 54


def outlasting(outage_seconds: float) -> dict[str, str]:
    """Return the variables under which a mesh outlasts such an outage, except those that the user has set."""
    settings = {
        # Monarch 0.7 leaks about 4 KB each time that it polls a mesh, so it polls rarely, and our agents,
        # pulses and leases find the dead. The margin covers the time between two polls.
        "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "10m",
        # Empty is never. Monarch would end the ranks of a spawner that has died, or whose poll has failed.
        "HYPERACTOR_MESH_ORPHAN_TIMEOUT": "",
        **dict.fromkeys(_SILENCE_TIMEOUTS, f"{_MARGIN_SECONDS + int(outage_seconds)}s"),
        **dict.fromkeys(_SPAWN_TIMEOUTS, f"{SPAWN_SECONDS}s"),
    }
    return {name: value for name, value in settings.items() if name not in os.environ}


def fits_sockets(folder: str) -> bool:
    """Return whether a folder's path is short enough to hold Monarch's Unix sockets."""
    return len(os.fsencode(folder)) <= _MAX_SOCKET_FOLDER_BYTES


def apply(outage_seconds: float = 0.0) -> None:
    """Put the settings in this process's environment, from which its children inherit them."""
    os.environ.update(outlasting(outage_seconds))
    os.environ.setdefault("MONARCH_FILE_LOG", "error")  # Otherwise its log grows without bound.
