"""The recipe's own trainer, with the protocol hooked into its steps."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torchtitan.components.dataloader import DataloaderExhaustedError
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan import components, data
from torchtitan_monarch.adapters.titan.shims import private
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.replica import Replica
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.supervision import Supervisor

# All replicas must start from the same weights, so that the first sync moves no state.
_DEFAULT_SEED = 0


class _StepDropped(Exception):
    """The sync did not admit this step's gradients, so the optimizer must not apply them."""


def build_trainer(
    config: Any, settings: FaultToleranceConfig, supervisor: Supervisor
) -> "FaultTolerantTrainer":
    owner = private.owner_of(config)
    trainer_type = type(f"FaultTolerant{owner.__name__}", (FaultTolerantTrainer, owner), {})
    return trainer_type(copy.copy(config), settings, supervisor)


class FaultTolerantTrainer(Trainer):
    replica: Replica | None = None
    checkpointer: Any
    validator: Any

    def __init__(self, config: Any, settings: FaultToleranceConfig, supervisor: Supervisor) -> None:
        self._settings = settings
        self._supervisor = supervisor
        self._is_throwaway = False
        self._wants_end = False
        self._passes_left = 0
        self.run_dir = config.dump_folder
        config.dump_folder = os.path.join(self.run_dir, "replicas", supervisor.name)
        if config.debug.seed is None:
            config.debug.seed = _DEFAULT_SEED
        if config.training.global_batch_size > 0:
            config.training.global_batch_size //= settings.num_replicas
        if supervisor.logs_metrics:
            config.metrics.enable_tensorboard = config.metrics.enable_wandb = False
        round_steps = Schedule.of(settings).round_steps
        config.dataloader = data.sharded_by_slot(
            config.dataloader, settings.num_replicas, lambda: round_steps * self._batches_per_step
        )
        super().__init__(config)
        if not isinstance(self.dataloader, data.SlotDataLoader):
            raise ConfigError(
                "The trainer replaced the dataloader that its config builds, so replicas would read the same "
                "data. Set config.dataloader in the recipe, not through an override or in the trainer."
            )

    def train(self) -> None:
        self._seed = torch.initial_seed()
        self._step_ranks = Ranks()
        shows_loss = self._step_ranks.gather(getattr(self, "pp_has_last_stage", True)).index(True)
        components.report_metrics(
            self.metrics_processor,
            self._supervisor if self._step_ranks.rank == shows_loss else None,
            lambda: self._is_throwaway,
        )
        self._warm_up()
        replica = self.replica = Replica(self, self._settings, self._supervisor)
        self.checkpointer = components.JoiningCheckpointer(self.checkpointer, replica)
        if self.config.validator.enable:
            self.validator = components.GlobalValidator(self.validator, replica, self._supervisor)
        self._batches = self.batch_generator(self.dataloader)
        super().train()
        self._supervisor.after_training(replica.ending or "completed")

    def should_continue_training(self) -> bool:
        assert self.replica is not None
        if not self.replica.should_continue():
            return False
        # A recipe's own reason to stop ends the job as running out of data does.
        self._wants_end = not super().should_continue_training()
        return True

    def train_step(self, data_iterator: Iterator[data.Batch]) -> None:
        """Reads its own iterator, because the one given is finished once the data has run out."""
        replica = self.replica
        assert replica is not None
        self._supervisor.report_activity("compute", self.step)
        self._supervisor.reach("compute", self.step)
        self._reseed(replica.slot)
        self._is_throwaway = replica.is_joining
        self._passes_left = self.gradient_accumulation_steps if replica.state.is_per_step else 0
        position = self.dataloader.position
        try:
            if not replica.is_joining and (self._wants_end or not self._all_ranks_have_data()):
                raise DataloaderExhaustedError
            super().train_step(data.repeat(self._sample) if replica.is_joining else self._batches)
        except _StepDropped:
            return
        except DataloaderExhaustedError:
            self.dataloader.position = position
            self._batches = self.batch_generator(self.dataloader)
            return (
                replica.end_data() if replica.state.is_per_step else replica.after_step(is_out_of_data=True)
            )
        finally:
            self._is_throwaway = False
        return replica.commit() if replica.state.is_per_step else replica.after_step()

    def forward_backward_step(self, **inputs: Any) -> torch.Tensor:
        replica = self.replica
        if replica is not None and replica.is_joining:
            loss = torch.zeros((), device=self.device)
        else:
            loss = super().forward_backward_step(**inputs)
        self._passes_left -= 1
        # After the last microbatch and before clipping, and outside any CUDA graph.
        if replica is not None and self._passes_left == 0 and not replica.reduce_gradients():
            raise _StepDropped
        return loss

    def close(self) -> None:
        if self.replica is not None:
            self.replica.close()
        super().close()

    @property
    def _batches_per_step(self) -> int:
        return self.gradient_accumulation_steps * self.num_pipeline_parallel_microbatches

    def _reseed(self, slot: int) -> None:
        """Dropout then differs between replicas, and is the same after a resume."""
        seed = xxhash.xxh64_intdigest(f"{self._seed} {slot} {self.step}".encode()) >> 1
        # `torch.manual_seed` would also record a stack trace for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.cuda.manual_seed(seed)

    def _all_ranks_have_data(self) -> bool:
        """A rank that ran out alone would leave the others waiting in a collective."""
        if self._step_ranks.size == 1 or getattr(self.config.dataloader, "infinite", False):
            return True
        return self._step_ranks.all(self.dataloader.has(self._batches_per_step))

    def _warm_up(self) -> None:
        """Run real steps at a learning rate of zero, so that all is compiled before anyone waits for us."""
        self.dataloader.seek(0, None)
        sample = next(self.dataloader, None)
        if sample is None:
            raise ConfigError("A replica's shard of the data is less than one batch; use more data.")
        self._sample = sample
        data.Cursor.decode(
            data.Cursor(data.Position(), self.dataloader.state_dict(), self.state_dict()).encode()
        )

        self.optimizers.state_dict()  # Creates the state of weights that these steps may not use.
        trainer_state = copy.deepcopy(self.state_dict())
        buffers = tensors.ModelTensors(self.model_parts).averaged.values()
        saved_buffers = [tensors.local(buffer).clone() for buffer in buffers]
        self._is_throwaway = True
        # A CUDA graph is captured in its second step.
        for _ in range(1 if self.config.training.disable_cuda_graphs or self.device.type == "cpu" else 2):
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = 0.0
            super().train_step(data.repeat(sample))
        self._is_throwaway = False
        for buffer, saved in zip(buffers, saved_buffers, strict=True):
            tensors.local(buffer).copy_(saved)
        self.load_state_dict(trainer_state)
        if self.device.type != "cpu":
            torch.cuda.empty_cache()  # Or the outer state would settle in blocks that every step needs.
