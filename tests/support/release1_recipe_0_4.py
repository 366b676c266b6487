"""`release1_recipe` in TorchTitan 0.4's terms. It only resumes, so its initial weights do not matter."""

from either_release import set_batch
from torchtitan.components.optim import AdamW

from torchtitan_monarch.recipes import builtin, models
from torchtitan_monarch.recipes.quickstart import quickstart


def recipe():
    models.FLAVORS["release1"] = models.ModelSize(dim=16, hidden_dim=24, num_layers=1)
    config = quickstart()
    config.model = builtin.build_model("release1")
    set_batch(config, 2, 32)
    config.dataloader.dataset_path = "text.jsonl"
    config.optim.optimizer.optimizers = [AdamW.Config(pattern=".*", lr=3e-3, eps=1e-4)]
    config.optim.lr_scheduler.warmup_steps = 5
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    config.metrics.log_freq = 4
    checkpointer = config.checkpointer
    checkpointer.enable, checkpointer.interval, checkpointer.keep_latest_k = True, 1000, 0
    return config
