import os
import subprocess
import sys

import pytest
from jobs import offline_hub

from torchtitan_monarch.adapters.versions import is_0_4

READ_A_ROW = """
from torchtitan_monarch.adapters.titan.config import catalog
from torchtitan.components.data import GrainDataLoader
dataset = catalog.dataset_at_path("dataloader", catalog.default_loader().dataset, "data")
config = GrainDataLoader.Config(dataset=dataset)
assert "datasets" not in sys.modules

sizes = {"max_context_length": 8, "num_tokens_per_microbatch": 8}
loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, **sizes)
print(tokenizer.decode(next(iter(loader)).input.tolist()), int("datasets" in sys.modules))
loader.close()
"""
READ_A_ROW_ON_0_3 = """
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset
assert "datasets" not in sys.modules

dataset = HuggingFaceTextDataset("c4_test", "data", tokenizer, seq_len=8)
inputs, _ = next(iter(dataset))
print(tokenizer.decode(inputs["input"].tolist()), dataset.state_dict()["sample_idx"])
"""


@pytest.mark.main
def test_datasets_is_imported_by_the_first_loader_that_needs_it(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "data.json").write_text('{"text": "one two three four"}\n' * 8)
    script = """
import sys
from torchtitan_monarch.adapters.titan import patches
patches.install()
import torchtitan_monarch.adapters.titan.trainer
from torchtitan_monarch.recipes.quickstart import quickstart
tokenizer = quickstart().tokenizer.build(tokenizer_path=".")
"""
    script += READ_A_ROW if is_0_4() else READ_A_ROW_ON_0_3
    offline = offline_hub(tmp_path / "hf")
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=os.environ | offline
    )
    assert result.stdout == "one two 1\n", result.stderr
