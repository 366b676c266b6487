"""Skip the two seconds that TorchTitan's rank 0 sleeps after training.

They keep its process alive for the other ranks, which a controller does anyway. Remove when TorchTitan
waits with a barrier.
"""

import time
from types import SimpleNamespace


def install() -> None:
    from torchtitan import trainer

    # It is the module's only sleep.
    trainer.time = SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None})
    trainer.logger.addFilter(lambda record: not str(record.msg).startswith("Sleeping 2 seconds"))
