"""Every place where TorchTitan reduces over ranks, or hooks the optimizer, has been looked at.

When this fails on a new release, read the new place. If it reduces over data parallelism, or keeps state in a
hook, extend `adapters/titan/tallies.py`, and a recipe of `test_recipes.py`.
"""

import re

import pytest
from config_files import by_release
from titan_source import source_files

PLACE = re.compile(
    r"""register_step_(pre|post)_hook\( | mesh\(\s*"(dp|dp_replicate|batch|loss)" | include_dp_axis=True
    | \bdist_(sum|max|mean|sum_tensor)\( | \ball_reduce\( | all_gather_object\(""",
    re.VERBOSE,
)
ON_0_4 = {
    "components/loss.py": (5, "over tensor parallelism"),
    "components/optim/optim.py": (3, "that the loss is finite, which the sync checks"),
    "components/optim/optimizer.py": (1, "makes moments, which the warm-up has done"),
    "components/validator.py": (4, "the held-out loss, which replicas share"),
    "distributed/utils.py": (7, "helpers, and the clipping norm over a pipeline"),
    "models/common/aux_loss.py": (2, "a tally"),
    "models/common/linear/async_linear.py": (2, "over tensor parallelism"),
    "models/common/moe/moe.py": (8, "two tallies, and the counts of the batch-wise balance loss"),
    "models/deepseek_v4/compressor.py": (1, "over tensor parallelism"),
    "models/flux/validator.py": (4, "the held-out loss, which replicas share"),
    "models/kimi_k2_7/qk_clip.py": (3, "a tally"),
    "observability/sdc_replayer.py": (2, "whether any rank's replay differs, which fails that replica"),
    "trainer.py": (7, "the counts of tokens, and the logged figures"),
}
ON_0_3 = {
    "components/loss.py": (3, "over tensor parallelism"),
    "components/optimizer/optimizer.py": (5, "a tally, and moments that the warm-up has made"),
    "components/validate.py": (4, "the held-out loss, which replicas share"),
    "distributed/linear.py": (1, "over tensor parallelism"),
    "distributed/utils.py": (11, "helpers, and the clipping norm over a pipeline"),
    "models/flux/trainer.py": (6, "the count of tokens, and the logged figures"),
    "models/flux/validate.py": (4, "the held-out loss, which replicas share"),
    "trainer.py": (7, "the count of tokens, and the logged figures"),
}


@pytest.mark.main
def test_every_reduction_and_hook_is_known():
    found = {path: len(PLACE.findall(text)) for path, text in source_files() if PLACE.search(text)}
    assert found == {path: count for path, (count, _) in by_release(ON_0_4, ON_0_3).items()}
