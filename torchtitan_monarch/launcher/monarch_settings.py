"""Monarch's settings. It reads them from the environment as it starts."""

import os

# Its other time limits stay long, because short ones misfire on a loaded host. Pulses find the
# frozen and the lost sooner.
_DEFAULTS = {
    "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "200ms",  # A crash is seen in this time, not in 10 s.
    "MONARCH_FILE_LOG": "off",  # Otherwise it grows without bound in the temporary folder.
}


def apply() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
