"""These functions let the warm-up compile a second shape of microbatch, and leave the first as fast as it is.

Why: at a second shape, `torch.compile` builds a graph for any shape, which is slower and would then serve
every pass. TorchTitan also makes it an error for one function to need more than a few graphs.

Remove when torch has public ways to keep shapes static for a while, and to count a function's graphs.
"""

import contextlib
import sys

# Torch allows eight for a function. A second shape doubles those of training, and validation needs some too.
_MAX_GRAPHS_PER_SHAPE = 3


def _most_graphs() -> int:
    module = sys.modules.get("torch._dynamo.convert_frame")
    return max(module.FRAME_COMPILE_COUNTER.values(), default=0) if module else 0


def has_compiled() -> bool:
    return _most_graphs() > 0


def has_room_for_a_shape() -> bool:
    return _most_graphs() <= _MAX_GRAPHS_PER_SHAPE


def kept_static() -> contextlib.AbstractContextManager[object]:
    """Have each new shape in the block get a graph of its own."""
    from torch._dynamo import config

    return config.patch(automatic_dynamic_shapes=False)
