"""A script for `launch`, whose model has one of each thing that a sync could get wrong."""

import argparse
from pathlib import Path

import torch
from pacing import wait_for_replacements
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchtitan_monarch import loop

BATCH_SIZE, VOCABULARY, MAX_NORM = 4, 11, 0.5


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.block = nn.Sequential(
            nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.tensor([0.0] * (VOCABULARY - 1) + [-torch.inf]))

    def forward(self, inputs, targets):
        logits = self.head(self.block(self.frozen(self.embedding(inputs).mean(dim=1))))
        return nn.functional.cross_entropy(logits + self.mask, targets)


def make_loader(num_samples):
    inputs = torch.randint(VOCABULARY - 1, (num_samples, 3), generator=torch.Generator().manual_seed(1))
    # With a generator of its own, a plain loop over it leaves dropout's random numbers alone.
    return DataLoader(TensorDataset(inputs, inputs[:, 0]), BATCH_SIZE, generator=torch.Generator())


def make_model(dropout):
    torch.manual_seed(7)
    return Model(dropout)


def make_optimizer(model, num_steps):
    """This scheduler also moves the momentum, and raises beyond its last step."""
    optimizer = torch.optim.AdamW(model.parameters())
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=num_steps)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()

    model, loader, num_ranks = make_model(args.dropout), make_loader(args.samples), 1
    if args.fsdp:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        num_ranks = torch.distributed.get_world_size()
        fully_shard(model.block)
        fully_shard(model)
    optimizer, scheduler = make_optimizer(model, -(-len(loader) // (args.accumulation * num_ranks)))

    run = loop.Run(
        model, optimizer, loader, epochs=1, scheduler=scheduler, accumulation_steps=args.accumulation
    )
    for batch in run:
        if args.accumulation == 1:
            optimizer.zero_grad()
        if run.backward(model(*batch)):
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            scheduler.step()
        if run.step % 5 == 0:
            with torch.no_grad():
                run.validate(lambda: model.eval()(*loader.dataset[:8]))
            model.train()
        if args.fsdp:
            wait_for_replacements()

    weights = model.state_dict()
    if args.fsdp:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if not args.fsdp or torch.distributed.get_rank() == 0:
        with args.save.open("xb") as file:  # It fails if a second replica gets here.
            torch.save(weights, file)


if __name__ == "__main__":
    main()
