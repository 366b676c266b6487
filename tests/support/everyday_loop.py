"""A loop with all that makes a step depend on more than its data, for a job that must hide its faults."""

import argparse
import random

import numpy
import torch
from pacing import wait_for_replacements
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torchtitan_monarch import loop

STEPS, ACCUMULATION, BATCH_SIZE, UNFREEZING_STEP = 40, 2, 8, 6


class Augmented(Dataset):
    rows = torch.rand(203, 4, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row + 0.1 * (torch.rand(4) + numpy.random.rand() + random.random()), 10 * row.prod()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scaled", action="store_true")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(3)
    first = nn.Linear(4, 8).requires_grad_(False)
    rest = nn.Sequential(
        nn.Tanh(), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8, momentum=None), nn.Dropout(0.2)
    )
    model = nn.Sequential(first, rest.append(nn.Linear(8, 1)))
    optimizer = torch.optim.AdamW(rest.parameters(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, gamma=0.8)
    # It begins so high that float32 overflows, and keeps growing back to there.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**123, growth_interval=3, enabled=args.scaled)
    loader = DataLoader(Augmented(), BATCH_SIZE, shuffle=True, num_workers=args.workers)

    run = loop.Run(
        model, optimizer, loader, steps=STEPS, scheduler=scheduler, accumulation_steps=ACCUMULATION
    )
    for inputs, targets in run:
        if run.step == UNFREEZING_STEP:
            optimizer.add_param_group({"params": first.requires_grad_(True).parameters()})
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs).flatten(), targets)
        if run.backward(scaler.scale(loss)):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            rest[-1].bias.grad += 0.01 * torch.randn(1)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            wait_for_replacements()
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
