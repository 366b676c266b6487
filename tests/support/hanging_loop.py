"""A loop with batch norm, whose second replica hangs once after its optimizer's step. Usage: STEPS"""

import sys
import threading

import torch
from torch import nn
from torch.utils.data import DataLoader

from torchtitan_monarch import loop
from torchtitan_monarch.adapters.pytorch import launched

HANGING_STEP = 3


def main(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    run = loop.Run(model, optimizer, DataLoader(torch.rand(256, 4), 8), steps=steps)
    for inputs in run:
        if run.backward(model(inputs).exp().mean()):
            optimizer.step()
            member = launched.current().context.link.member
            if run.step == HANGING_STEP and (member.slot, member.attempt) == (1, 0):
                threading.Event().wait()
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
