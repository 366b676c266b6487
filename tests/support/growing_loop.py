"""A loop that trains until it is stopped. Its replicas stay equal only if they draw alike."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from torchtitan_monarch import loop

BATCH_SIZE = 4


def main():
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Dropout(0.2), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = loop.Run(model, optimizer, DataLoader(range(10), BATCH_SIZE), steps=100_000, accumulation_steps=2)
    for words in run:
        if run.backward((model(words) - 1).square().mean()):
            model[2].bias.grad += torch.randn(1)
            optimizer.step()
            time.sleep(0.05)


if __name__ == "__main__":
    main()
