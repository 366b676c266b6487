import itertools
import pickle

import pytest

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.errors import ConfigError


@pytest.mark.titan04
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
