"""The model of `quality.py`: a Llama 3 of 2.8M parameters, a size that the search for the rule never saw."""

from dataclasses import dataclass

from torchtitan_monarch.adapters.titan.upstream import Trainer, derive
from torchtitan_monarch.recipes import models, quickstart


class ValidatingLast(Trainer):
    """Validates once, at the last step, which a job that ends by tokens does not know ahead."""

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        pass

    def train(self) -> None:
        self.validator.should_validate = self._is_last
        super().train()

    def _is_last(self, step: int) -> bool:
        if not hasattr(self, "_replica_session"):
            return step == self.config.training.steps
        session = self._replica_session
        if session.ending is not None or not session.has_whole_copy:
            return False
        commit = session.last_commit
        return step == commit.step >= (commit.bound_step or self.config.training.steps)


def recipe() -> Trainer.Config:
    models.FLAVORS["quality"] = models.ModelSize(dim=192, hidden_dim=512, num_layers=6)
    config = derive(quickstart.quickstart(), ValidatingLast.Config)
    config.model = models.model_registry("quality", seq_len=256)
    config.training.max_context_length = 256
    config.training.disable_cuda_graphs = True
    config.optim.lr_scheduler.warmup_steps = 100
    config.metrics.log_freq = 100
    config.checkpointer.enable = False
    return config
