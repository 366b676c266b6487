"""Sign the pickles that a replica's ranks exchange, so that a stranger's is never loaded.

Why: Gloo, NCCL and their stores cannot check a secret, so a stranger could get bytes into a collective.
`all_gather_object` and its kin would unpickle them, whether this package, DCP or the user's code called.
This sets `_pickler` and `_unpickler` in `torch.distributed.distributed_c10d`.

Remove when torch has a public way to choose the pickler of its object collectives.
"""

import hmac
import io
import pickle

from torch.distributed import distributed_c10d

from torchtitan_monarch.access.handshake import sign


def install(secret: str) -> None:
    """Sign with this secret from now on. Every rank must call this before the same collective."""

    class _Pickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def dump(self, value: object) -> None:
            data = pickle.dumps(value)
            self._file.write(sign(secret, "pickle", data))
            self._file.write(data)

    class _Unpickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def load(self) -> object:
            signature = self._file.read(32)
            data = self._file.read()
            if not hmac.compare_digest(signature, sign(secret, "pickle", data)):
                raise RuntimeError(
                    "A remote rank sent an object that is not signed with this job's secret. "
                    "All ranks need the same release, and one dump_folder that they share."
                )
            return pickle.loads(data)

    vars(distributed_c10d).update(_pickler=_Pickler, _unpickler=_Unpickler)
