"""A recipe that goes wrong around its checkpoints. A fault strikes if RUN_DIR has a file of its name."""

import os
import signal
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import paced_recipe
import torch.distributed as dist
from torchtitan.models.common import config_utils

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes import models


class FaultyTrainer(paced_recipe.PacedTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        save, state_dict = self.checkpointer.save, self.lr_schedulers.state_dict

        def save_and_die(*args, **kwargs):
            save(*args, **kwargs)
            if self._takes("die-in-export"):
                os.kill(os.getpid(), signal.SIGKILL)

        def state_dict_or_error():
            if hasattr(self, "run_dir") and self._takes(f"fail-to-stage-{self.step}"):
                raise MemoryError("no room for a copy")
            return state_dict()

        self.checkpointer.save, self.lr_schedulers.state_dict = save_and_die, state_dict_or_error

    def train_step(self, data_iterator):
        if getattr(self, "replica", None) is None:
            return super().train_step(data_iterator)
        optimizer = next(iter(self.optimizers))
        used = Path(self.run_dir, f"weight-decay-{self.replica.slot}")
        used.write_text(str(optimizer.param_groups[0]["weight_decay"]))
        if self._takes(f"poison-{self.step}"):
            next(iter(optimizer.state.values()))["exp_avg_sq"].fill_(float("inf"))
        if Path(self.run_dir, f"hang-{self.step}").exists() and dist.get_rank() == dist.get_world_size() - 1:
            Path(self.run_dir, "is-hanging").touch()
            threading.Event().wait()
        super().train_step(data_iterator)

    def _takes(self, fault):
        if is_due := hasattr(self, "run_dir") and (path := Path(self.run_dir, fault)).exists():
            path.unlink()
        return is_due


def tiny():
    return derive(paced_recipe.tiny(), FaultyTrainer.Config)


def one_kv_head():
    """Its keys and values are saved as views of one fused weight, with an offset."""
    config = tiny()
    model, shape = as_0_4(config).model, models.FLAVORS["tiny"]
    init = model.lm_head.param_init
    attention = config_utils.make_gqa_config(
        dim=shape.dim,
        n_heads=shape.dim // models.HEAD_DIM,
        n_kv_heads=1,
        head_dim=models.HEAD_DIM,
        rope=model.layers[0].attention.rope,
        inner_attention=config_utils.get_attention_config("flex"),
        wqkv_param_init=init,
        wo_param_init=init,
        **({"enable_sp": True} if is_0_4() else {"fuse_qkv": True}),
    )
    model.layers = [replace(layer, attention=attention) for layer in model.layers]
    return config
