import itertools
import pickle

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.patches import cpu_attention
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.titan04


@pytest.mark.parametrize("lengths", [(4, 4, 4), (1, 3, 2, 2, 4), (5, 7), (12,)])
def test_attention_by_rows_is_dense_attention(lengths):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 12, 16, generator=generator) for heads in (4, 2, 2))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    mask = cpu_attention.create_block_mask(
        lambda b, h, query, key: (query >= key) & (document[query] == document[key]), 1, None, 12, 12
    )
    options = {"score_mod": None, "scale": None, "enable_gqa": True, "return_aux": AuxRequest()}
    actual, expected = (
        attend(q, k, v, block_mask=mask, **options)[0]
        for attend in (cpu_attention.attend_by_rows, cpu_attention.attend)
    )
    torch.testing.assert_close(actual, expected)


def test_a_streams_cursor_is_read_as_plain_values_only(tmp_path, monkeypatch):
    patches.install()
    import datasets
    from torchtitan.components import data

    rows = datasets.Dataset.from_dict({"number": range(9)}).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: rows)
    source = data.HuggingFaceStreamingSource.Config(path="rows", split="train").build()
    policy = data.DatasetIterationPolicy(
        seed=0, shuffle=False, repeat=False, dp_rank=0, dp_world_size=1, streaming_shuffle_buffer_size=1
    )
    first = iter(source.build_iter_dataset(dataset_iteration_policy=policy))
    list(itertools.islice(first, 3))
    state = first.get_state()
    second = iter(source.build_iter_dataset(dataset_iteration_policy=policy))
    second.set_state(state)
    assert next(second) == {"number": 3}

    with pytest.raises(ConfigError, match=r"holds a pathlib\..*cannot be loaded safely"):
        second.set_state(state | {"hf": pickle.dumps(tmp_path)})
