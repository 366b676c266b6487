"""The recipe of the runs in tests/jobs/release1. Release 1 runs it too, and a change needs a new recording.

It is made so that another CPU or torch gives nearly the same weights: all is float32, the initial
weights do not depend on how torch draws a sharded or a normal sample, and Adam's epsilon is large
enough that rounding errors in a tiny gradient stay tiny.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.trainer import Trainer

from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

DIM, VOCAB_SIZE, SEQ_LEN = 16, 272, 32


def _fill(weight, seed):
    values = (torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed)) - 0.5) / 2
    if isinstance(weight, DTensor):
        values = distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
    with torch.no_grad():
        weight.copy_(values)


def _uniform(seed):
    return {"weight": partial(_fill, seed=seed)}


def _norm():
    return RMSNorm.Config(normalized_shape=DIM, param_init={"weight": torch.nn.init.ones_})


def _model():
    attention = config_utils.make_gqa_config(
        dim=DIM,
        n_heads=1,
        n_kv_heads=1,
        head_dim=DIM,
        rope=ComplexRoPE.Config(dim=DIM, max_seq_len=SEQ_LEN, theta=10_000),
        inner_attention=config_utils.get_attention_config("flex"),
        wqkv_param_init=_uniform(1),
        wo_param_init=_uniform(2),
    )
    feed_forward = config_utils.make_ffn_config(
        dim=DIM, hidden_dim=24, w1_param_init=_uniform(3), w2w3_param_init=_uniform(4)
    )
    block = Llama3TransformerBlock.Config(
        attention=attention, attention_norm=_norm(), feed_forward=feed_forward, ffn_norm=_norm()
    )
    return Llama3Model.Config(
        vocab_size=VOCAB_SIZE,
        dim=DIM,
        layers=[block],
        norm=_norm(),
        tok_embeddings=Embedding.Config(num_embeddings=VOCAB_SIZE, embedding_dim=DIM, param_init=_uniform(5)),
        lm_head=Linear.Config(in_features=DIM, out_features=VOCAB_SIZE, param_init=_uniform(6)),
    )


def recipe():
    return Trainer.Config(
        model_spec=replace(llama3.model_registry("debugmodel"), flavor="release1", model=_model()),
        tokenizer=ByteTokenizer.Config(),
        hf_assets_path=".",
        dataloader=LocalTextLoader.Config(dataset_path="text.jsonl"),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        optimizer=default_adamw(lr=3e-3, eps=1e-4),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=5, decay_ratio=0.5, min_lr_factor=0.1),
        training=TrainingConfig(
            local_batch_size=2, seq_len=SEQ_LEN, mixed_precision_param="float32", disable_cuda_graphs=True
        ),
        activation_checkpoint=None,
        metrics=MetricsProcessor.Config(log_freq=4),
        checkpoint=CheckpointManager.Config(
            enable=True, interval=1000, keep_latest_k=0, last_save_model_only=False
        ),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )
