"""This package has every monkeypatch and private upstream name that the TorchTitan adapter uses.

Each says why it is there and when to remove it. Importing the package does not import torch.
"""

import functools

from torchtitan_monarch.adapters import versions


@functools.cache
def install() -> None:
    """Check the versions, and apply the patches that every process needs before it uses TorchTitan.

    TorchTitan may be imported already. A training process installs for itself the patches that only it needs.
    """
    versions.check()
    from torchtitan_monarch.adapters.titan.patches import cpu

    # The driver reads the list of visible GPUs only once, and the imports below may start the driver.
    cpu.hide_gpus_if_asked()
    if not versions.is_0_4():
        from torchtitan_monarch.adapters.titan.patches import titan_0_3

        return titan_0_3.install()

    from torchtitan_monarch.adapters.titan.patches import lazy_imports, loader_states, noise, older_torch

    noise.drop_routine_warnings()
    older_torch.install_before_0_4_is_imported()
    older_torch.install_for_both_releases()
    if cpu.is_selected():
        from torchtitan_monarch.adapters.titan.patches import cpu_attention

        cpu.install()
        cpu_attention.install()
    lazy_imports.install()
    older_torch.install_after_0_4_is_imported()
    loader_states.unpickle_only_plain_values()
