"""Every rank comes to the job's agreement on the norm, also one that has nothing to clip."""

import pytest
import torch
from torchtitan.distributed import utils

from torchtitan_monarch.adapters.titan.patches import private


@pytest.mark.parametrize("has_gradient", [True, False])
def test_each_clipping_reports_its_norm_once(monkeypatch, has_gradient):
    for name in ("clip_grad_norm_", "torch"):  # So that the patch is undone.
        monkeypatch.setattr(utils, name, getattr(utils, name))
    weight = torch.zeros(4, requires_grad=True)
    weight.grad = torch.ones(4) if has_gradient else None
    norms = []
    private.watch_clipping(1, lambda norm: norms.append(float(norm)))
    utils.clip_grad_norm_([weight], 1.0, foreach=True)
    assert norms == [2.0 if has_gradient else 0.0]
