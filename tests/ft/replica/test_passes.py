"""A GPU reports an error of the passes late, and the step's data must still be a suspect then."""

from unittest import mock

import pytest
import torch

from torchtitan_monarch.ft.replica.passes import Passes
from torchtitan_monarch.ft.roster.link.rank import RankLink


@pytest.mark.parametrize("has_error", [False, True])
def test_passes_are_over_only_once_the_gpu_has_run_them(monkeypatch, has_error):
    fake_event = mock.Mock(**{"elapsed_time.return_value": 1.0})
    monkeypatch.setattr(torch.cuda, "Event", lambda **options: fake_event)
    on_over = mock.Mock()
    passes = Passes(RankLink(), torch.device("cuda"), 1, on_over)
    passes.mark_end()
    passes.hand_over()
    assert not on_over.called
    if has_error:
        fake_event.synchronize.side_effect = RuntimeError("CUDA error: device-side assert triggered")
        with pytest.raises(RuntimeError, match="device-side assert"):
            passes.wait()
    else:
        passes.wait()
    assert on_over.called != has_error
