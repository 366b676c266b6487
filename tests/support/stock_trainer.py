"""`stock_trainer.py JOB.toml [flags]`: the recipe's own trainer, with the CPU patches and no plugin."""

import sys

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan import host, patches

if __name__ == "__main__":
    patches.install()
    from torchtitan_monarch.adapters.titan.upstream import derive, init_logger

    init_logger()
    config = config_registry.load(sys.argv[1], sys.argv[2:])
    trainer = host.adapt(derive(config, config.recipe_type)).build()
    assert not hasattr(trainer, "_rank_context")
    trainer.train()
    trainer.close()
