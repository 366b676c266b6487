"""Refuses, by name and before any step, what a Trainer cannot do in a replica."""

import os

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerControl, TrainingArguments
from transformers.optimization import GreedyLR
from transformers.trainer_utils import get_last_checkpoint

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError

_SCALING = "Each replica would scale its loss and skip steps by itself. Use bf16."
_BEST = (
    "The job saves at commits, and the Trainer writes no checkpoint of its own. Find the best step in the "
    "`validation` events, and give it to `torchtitan-monarch export --step`."
)
_BOUND = "The Trainer's schedule follows its own arguments. Set max_steps or num_train_epochs there."
_ARGUMENTS = {
    "deepspeed": "DeepSpeed keeps weights and optimizer where a heal cannot reach them. Use DDP or FSDP 2.",
    "fp16": _SCALING,
    "use_vllm": "A heal would not reach vLLM's copy of the weights. Generate with transformers.",
    "sync_ref_model": "A heal would not reach the reference model. Keep it fixed.",
    "auto_find_batch_size": "All replicas must cut the data alike. Set per_device_train_batch_size.",
    "load_best_model_at_end": _BEST,
    "enable_jit_checkpoint": "The job itself saves when it gets SIGTERM. Turn it off.",
}


def _refusal(what: str, why: str) -> ConfigError:
    return ConfigError(f"{what} cannot be used under `torchtitan-monarch launch`. {why}")


def check_arguments(args: TrainingArguments, settings: FaultToleranceConfig) -> None:
    for name, why in _ARGUMENTS.items():
        if getattr(args, name, None):
            raise _refusal(f"The Trainer's `{name}`", why)
    if args.save_strategy == "best":
        raise _refusal('The Trainer\'s `save_strategy="best"`', _BEST)
    if args.optim in ("lomo", "adalomo") or args.optim.endswith("_layerwise"):
        raise _refusal(
            f"The optimizer {args.optim.value}", "It steps during the backward pass. Choose another optim."
        )
    for key in ("max_tokens", "max_epochs"):
        if getattr(settings, key) is not None:
            raise ConfigError(f"fault_tolerance.{key} cannot be used with a Trainer. {_BOUND}")
    if generates(args):
        _check_generation(args)


def generates(args: TrainingArguments) -> bool:
    """Say whether the arguments are those of one of TRL's online trainers, such as GRPO."""
    return hasattr(args, "steps_per_generation")


def _check_generation(args: TrainingArguments) -> None:
    num_passes = args.steps_per_generation * args.num_iterations
    if args.gradient_accumulation_steps % num_passes:
        raise _refusal(
            "A generation that outlasts an optimizer step",
            "Its later steps may be assigned to another replica, which does not have it. Make "
            f"gradient_accumulation_steps ({args.gradient_accumulation_steps}) a multiple of "
            f"steps_per_generation times num_iterations ({num_passes}).",
        )


def check_trainer(trainer: Trainer, resume_from_checkpoint: str | bool | None) -> None:
    """Check what the arguments do not show, since Accelerate also takes settings from the environment."""
    accelerator = trainer.accelerator
    folder = trainer.args.output_dir
    if trainer.is_deepspeed_enabled:
        raise _refusal("DeepSpeed", _ARGUMENTS["deepspeed"])
    if accelerator.mixed_precision in ("fp16", "fp8"):
        raise _refusal(f"Mixed precision in {accelerator.mixed_precision}", _SCALING)
    if trainer.is_fsdp_enabled and not accelerator.is_fsdp2:
        raise _refusal("FSDP 1", 'A heal cannot find its flat weights. Set fsdp_config={"version": 2}.')
    if trainer.is_model_parallel or trainer.args.n_gpu > 1:
        raise _refusal(
            "A model on several GPUs of one process",
            "Leave out device_map, and set monarch.procs_per_host for a process on each GPU.",
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise _refusal("Tensor, context or sequence parallelism in a Trainer", "Use DDP or FSDP 2.")
    if trainer.hp_search_backend is not None:
        raise _refusal("`hyperparameter_search`", "A job is one run. Launch one for each trial.")
    # With True and nothing to load, the script only asks for what the job does anyway.
    if resume_from_checkpoint is True:
        resume_from_checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    if resume_from_checkpoint:
        raise _refusal(
            f"`resume_from_checkpoint` ({resume_from_checkpoint})",
            "The same command resumes from the job's own checkpoints. To start from that one's weights, "
            "load them with from_pretrained.",
        )


def check_prepared(trainer: Trainer, loader: DataLoader[object]) -> None:
    """Check the dataloader and the scheduler, which exist only once `train()` has made them."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise _refusal(
            "A streaming train_dataset",
            "A replica takes over another's rows by their numbers. Use a dataset with a length.",
        )
    if loader.batch_sampler is None:
        raise _refusal(
            "A training DataLoader with batch_size=None", "Give it a batch_size or a batch_sampler."
        )
    if not len(loader):
        raise ConfigError(
            "The train_dataset is less than one batch. Give it more rows, or lower the batch size."
        )
    if isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR):
        raise _refusal(
            f"The scheduler {type(trainer.lr_scheduler).__name__}",
            "A replica that heals must find the rate from the step alone. Choose another lr_scheduler_type.",
        )


def check_control(control: TrainerControl) -> None:
    """Check what the callbacks have asked for in a step."""
    if control.should_epoch_stop:
        raise _refusal(
            "A callback's `should_epoch_stop`", "The job trains on all of an epoch. Set should_training_stop."
        )
