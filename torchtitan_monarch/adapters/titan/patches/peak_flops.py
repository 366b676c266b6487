"""This patch gives MFU the peak of the device that trains, or shows no MFU.

Why: TorchTitan takes an A100's peak for any device that it does not know, and a whole GPU's for a partition.

Remove when TorchTitan knows these devices and has no such fallback.
"""

import functools
import logging
import math
from collections.abc import Callable

_A100 = 312e12
# AMD's dense bfloat16 peak, and the compute units that reach it. The first name that matches wins.
# TorchTitan's own figures are kept where it has one, so that MFU compares with a plain run's.
_AMD = {
    "MI355X": (2500e12, 256),
    "MI350X": (2300e12, 256),
    "MI325X": (1300e12, 304),
    "MI300X": (1300e12, 304),
    "MI300A": (980.6e12, 228),
    # Each of the two dies is a device. The MI250 has the same name in torch, and 104 of these units.
    "MI250": (191.5e12, 110),
    "MI210": (181e12, 104),
}


def peak_of(name: str, count_units: Callable[[], int], ask_torchtitan: Callable[[str], float]) -> float:
    """Return the peak FLOPS of the device with this name, or NaN if it is unknown."""
    for part, (peak, num_units) in _AMD.items():
        if part in name:
            return peak * count_units() / num_units
    peak = ask_torchtitan(name)
    return math.nan if peak == _A100 and "A100" not in name else peak


@functools.cache
def install() -> None:
    from torchtitan.tools import utils

    from torchtitan_monarch.adapters.titan.upstream import MetricsProcessor

    def count_units() -> int:
        return utils.device_module.get_device_properties(utils.get_local_device()).multi_processor_count

    utils.get_peak_flops = functools.partial(
        peak_of, count_units=count_units, ask_torchtitan=utils.get_peak_flops
    )
    utils.logger.addFilter(_is_no_fallback)
    initialize = MetricsProcessor.__init__

    @functools.wraps(initialize)
    def initialize_without_guess(self: MetricsProcessor, *args: object, **kwargs: object) -> None:
        initialize(self, *args, **kwargs)
        # The processor reads this flag only to leave MFU out.
        self.has_quantization |= math.isnan(self.gpu_peak_flops)

    MetricsProcessor.__init__ = initialize_without_guess


def _is_no_fallback(record: logging.LogRecord) -> bool:
    return not str(record.msg).endswith("fallback to A100")
