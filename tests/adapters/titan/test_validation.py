"""The shares of a validation together hold what plain TorchTitan reads."""

import itertools
import json

import pytest
import torch.distributed as dist

from torchtitan_monarch.adapters.titan import installed, upstream  # noqa: F401
from torchtitan_monarch.adapters.titan.validation import _Share, _ShareLoaderConfig
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

pytestmark = pytest.mark.main


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads three documents, for a share or as the rank of a plain job."""
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    texts = [" ".join(map(str, range(start, start + 20))) for start in (100, 200, 300)]
    (path := tmp_path / "held_out.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    shape = {"max_context_length": 8, "num_tokens_per_microbatch": 16}
    shape = shape if is_0_4() else {"seq_len": 8, "local_batch_size": 2}

    def labels(num_passes, share=None, rank=0, num_ranks=1):
        config = LocalTextLoader.Config(dataset_path=str(path), infinite=num_passes is not None)
        if share is not None:
            config = _ShareLoaderConfig(config, _Share(*share, num_passes, 1))
        tokenizer = ByteTokenizer.Config().build(tokenizer_path=".")
        loader = config.build(dp_world_size=num_ranks, dp_rank=rank, tokenizer=tokenizer, **shape)
        batches = itertools.islice(loader, num_passes)
        found = [installed.batches.to_pair(batch)[1].tolist() for batch in batches]
        assert share is None or (config.is_read and config.num_tokens == 16 * len(found))
        return found

    return labels


def test_a_share_is_what_that_rank_of_a_plain_job_reads(read):
    for number in range(3):
        assert read(2, share=(number, 3)) == read(2, rank=number, num_ranks=3)


def test_shares_take_turns_at_data_that_is_too_little_to_cut(read):
    assert [read(2, share=(number, 4)) for number in range(4)] == [read(8)[number::4] for number in range(4)]


@pytest.mark.parametrize("num_shares", [2, 20])
def test_all_the_data_is_the_same_batches_at_any_size(read, num_shares):
    whole = read(None)
    assert 2 < len(whole) < 20
    for number in range(num_shares):
        assert read(None, share=(number, num_shares)) == whole[number::num_shares]
