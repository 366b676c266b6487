"""A recipe whose model remembers each sample that it is fed, so that an audit needs nothing of our ledger.

A sample's labels begin with its number. Each feeding adds 1 and a random unit vector to that sample's row of
a buffer, which is averaged, healed, saved and rolled back as the weights are. So work that is lost leaves no
trace, and a row's vector is as long as its count only if exactly one feeding has reached the model.
"""

import json
import random
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from either_release import Trainer
from jobs import read_weights
from paced_recipe import tiny
from votes import mark_first_vote

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.indexed import IndexedLoader

ROWS, SEQ_LEN, DIGITS = 4, 32, 5
_DIRECTIONS = 8


def text_of(sample):
    """With the mark of its end, one row of labels."""
    return f"{sample:0{DIGITS}}".ljust(SEQ_LEN - 1, "abc"[sample % 3])


def ids_of(sample):
    return [*text_of(sample).encode(), ord("\n")]


def write_data(folder, num_samples):
    """For the recipes that read files."""
    samples = range(num_samples)
    np.save(folder / "tokens.npy", np.array([0, *(n for each in samples for n in ids_of(each))], np.uint16))
    (folder / "text.jsonl").write_text(
        "".join(json.dumps({"text": text_of(each)}) + "\n" for each in samples)
    )


def samples_by_count(checkpoint):
    """Those that never reached the model, and those that did more than once."""
    tally = read_weights(checkpoint)["tally"].double()
    counts, lengths = tally[:, 0], tally[:, 1:].norm(dim=1)
    return (counts < 1e-3).nonzero().flatten().tolist(), (
        counts - lengths > 1e-3
    ).nonzero().flatten().tolist()


class TallyTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        num_samples: int = 0

    def __init__(self, config):
        super().__init__(config)
        self.model_parts[0].register_buffer("tally", torch.zeros(config.num_samples, 1 + _DIRECTIONS))
        if is_0_4():
            prepare = self.model_parts[0].preprocess_inputs

            def count_and_prepare(inputs, **others):
                if self.model_parts[0].training:
                    self._count(inputs["labels"].view(-1, SEQ_LEN))
                return prepare(inputs, **others)

            self.model_parts[0].preprocess_inputs = count_and_prepare

    def train(self):
        if hasattr(self, "run_dir"):  # A plain run has no votes.
            mark_first_vote(self.run_dir)
        super().train()

    def should_continue_training(self):
        """It takes no step after the commit of the step in the file `limit`, while there is one."""
        if (replica := getattr(self, "replica", None)) and replica.ending is None:
            self._rank_context.link.report_activity("wait", self.step)
            while not replica.is_following and replica.state.ledger.commit.step >= _read_limit():
                time.sleep(0.02)
        return super().should_continue_training()

    def forward_backward_step(self, *, input_dict, labels, **others):
        self._count(labels)
        return super().forward_backward_step(input_dict=input_dict, labels=labels, **others)

    def _count(self, labels):
        added = torch.zeros_like(tally := self.model_parts[0].tally)
        for row in labels.tolist():
            if row[0] >= 0:
                vector = torch.tensor([random.SystemRandom().gauss(0, 1) for _ in range(_DIRECTIONS)])
                added[int(bytes(row[:DIGITS]))] += torch.cat([torch.ones(1), vector / vector.norm()])
        dist.all_reduce(added)
        tally += added


def _read_limit():
    try:
        return int(Path("limit").read_text())
    except FileNotFoundError:
        return float("inf")


def set_limit(job, step):
    (job.folder / "next-limit").write_text(str(step))
    (job.folder / "next-limit").rename(job.folder / "limit")


def _tallied(dataloader):
    base = tiny()
    plain = {field.name: getattr(base, field.name) for field in fields(Trainer.Config)}
    config = derive(Trainer.Config(**plain), TallyTrainer.Config, dataloader=dataloader)
    checkpoint = as_0_4(config).checkpointer
    checkpoint.enable, checkpoint.interval, config.training.steps = True, 1000, 1000
    return config


def indexed():
    return _tallied(IndexedLoader.Config(dataset_path="tokens.npy"))


def own_loader():
    from worker_loader import BuildLoggingTrainer, OwnLoader

    return derive(_tallied(OwnLoader.Config(num_workers=2)), BuildLoggingTrainer.Config)


def stream():
    return _tallied(LocalTextLoader.Config(dataset_path="text.jsonl", infinite=False))


def hub_stream():
    """As TorchTitan streams c4."""
    if is_0_4():
        from torchtitan.components import data
        from torchtitan.components.data.text_datasets import DATASETS

        files = {"data_files": "text.jsonl"}
        source = data.HuggingFaceStreamingSource.Config(path="json", split="train", load_dataset_kwargs=files)
        dataset = data.ConcatThenSplitPackingConfig(dataset=replace(DATASETS["c4"], source=source))
        return _tallied(data.GrainDataLoader.Config(dataset=dataset, repeat=False))

    from datasets import load_dataset
    from torchtitan.hf_datasets import DatasetConfig, text_datasets

    def load(path):
        return load_dataset("json", data_files=path, split="train", streaming=True)

    text_datasets.DATASETS["tally"] = DatasetConfig("text.jsonl", load, lambda sample: sample["text"])
    return _tallied(text_datasets.HuggingFaceTextDataLoader.Config(dataset="tally", infinite=False))
