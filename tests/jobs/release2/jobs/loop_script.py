"""A plain loop, with a frozen layer and a buffer. Release 2 runs it too: a change needs a new recording."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchtitan_monarch import loop

# Uniform samples are the same on every CPU, and normal ones are not.
generator = torch.Generator().manual_seed(0)
model = nn.Sequential(
    nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)
)
for weight in model.parameters():
    weight.data = torch.rand(weight.shape, generator=generator) - 0.5
model[0].requires_grad_(False)

inputs = torch.rand(320, 4, generator=generator)
loader = DataLoader(TensorDataset(inputs, inputs.prod(1, keepdim=True)), 8, shuffle=True, generator=generator)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))

run = loop.Run(model, optimizer, loader, epochs=2, scheduler=scheduler)
for batch, targets in run:
    if run.backward(nn.functional.mse_loss(model(batch), targets)):
        optimizer.step()
