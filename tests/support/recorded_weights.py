"""Compares a run's weights with those that an earlier release recorded, perhaps on another CPU."""

import torch

# Another CPU rounds differently. Now and then that moves a bfloat16 delta by a whole level, so a few
# weights may differ by much more than the rest. A change of the algorithm moves them all: the mean
# error is 3e-8 between AVX-512 and SSE, and 9e-5 between bfloat16 and float32 deltas.
MEAN_TOLERANCE = 1e-6
MAX_TOLERANCE = 1e-3


def assert_recorded_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=MAX_TOLERANCE)
    errors = torch.cat([(found[key] - expected[key]).abs().flatten() for key in expected])
    assert errors.mean() < MEAN_TOLERANCE
