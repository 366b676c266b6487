import pytest
import torch

from torchtitan_monarch.adapters.pytorch import speed

IDS = torch.zeros(4, 16, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (IDS, 64),
        ((IDS, IDS), 64),
        ({"weights": torch.ones(4), "input_ids": IDS}, 64),
        ([torch.ones(4, 3), torch.zeros(4, dtype=torch.long)], 4),
        ([{"prompt": "a"}, {"prompt": "b"}], 2),
    ],
)
def test_a_batch_counts_its_token_ids_or_else_its_samples(batch, expected):
    assert speed.tokens_in(batch) == expected


def test_a_step_that_is_computed_again_counts_once_and_a_validation_takes_no_time(monkeypatch):
    monkeypatch.setattr(speed.time, "perf_counter", iter([10.0, 15.0]).__next__)
    meter = speed.SpeedMeter()
    for _ in range(2):
        meter.begin_step()
        meter.count(IDS)
    meter.keep_step()
    meter.leave_out(3.0)
    result = meter.take()
    monkeypatch.undo()
    assert result == 32
