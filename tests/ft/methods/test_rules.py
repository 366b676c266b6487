"""What each method gives to the protocol's rules."""

import subprocess
import sys

import pytest

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.methods.base import method_of

_BUILD_ALL_RULES = """
import sys
from unittest.mock import Mock
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.config.sync_methods import SYNC_METHODS
from torchtitan_monarch.ft.settings import rules_of

for name in SYNC_METHODS:
    settings = FaultToleranceConfig(semi_sync_method=name)
    rules = rules_of("job", settings, Mock(saves=False), total_steps=100, monarch=None)
    print(name, rules.schedule.round_steps, rules.digest_steps, rules.outlier_factor, *rules.outer[:2])
print("torch" in sys.modules)
"""


def test_the_controller_gets_each_methods_rules_without_torch():
    output = subprocess.check_output([sys.executable, "-c", _BUILD_ALL_RULES], text=True)
    assert output.splitlines() == [
        "diloco 20 1 10.0 0.7 0.9",
        "local_sgd 20 1 10.0 1.0 0.0",
        "none 1 20 1000.0 1.0 0.0",
        "False",
    ]


def test_an_unknown_method_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match='is "DiLoCo"; set it to "diloco" or "local_sgd" or "none"'):
        method_of(FaultToleranceConfig(semi_sync_method="DiLoCo"))
