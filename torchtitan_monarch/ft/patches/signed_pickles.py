"""Signs the pickles that a replica's ranks exchange, so that a stranger's is never loaded.

Gloo, NCCL and their stores cannot check a secret, so a stranger could get bytes into a collective.
`all_gather_object` and its kin would unpickle them, whether this package, DCP or the user's code called.
"""

import hmac
import io
import pickle
from typing import Any

from torch.distributed import distributed_c10d

from torchtitan_monarch.access.handshake import sign


def install(secret: str) -> None:
    """Every rank of a replica must call this before the same collective.

    It sets two private names of torch's, which has no public way to choose the pickler.
    """

    class Pickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def dump(self, value: object) -> None:
            data = pickle.dumps(value)
            self._file.write(sign(secret, "pickle", data))
            self._file.write(data)

    class Unpickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def load(self) -> Any:
            signature = self._file.read(32)
            data = self._file.read()
            if not hmac.compare_digest(signature, sign(secret, "pickle", data)):
                raise RuntimeError(
                    "A remote rank sent an object that is not signed with this job's secret. "
                    "All ranks need the same release, and one dump_folder that they share."
                )
            return pickle.loads(data)

    vars(distributed_c10d).update(_pickler=Pickler, _unpickler=Unpickler)
