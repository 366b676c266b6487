"""The patch for TorchTitan 0.4, and the test that it brings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[2]
# The patch only adds packages, so the installed TorchTitan can stand for the rest of a checkout.
RUN_ITS_TEST = """
import os, unittest
import torchtitan.experiments, torchtitan_recipes
from torchtitan_monarch.launcher.host.template import Template

Template.fork_ahead()
for package in (torchtitan.experiments, torchtitan_recipes):
    package.__path__.append(os.path.abspath(package.__name__.replace(".", "/")))
from torchtitan_recipes.monarch.llama3 import llama3_8b

assert llama3_8b().fault_tolerance.num_replicas == 16
unittest.main("torchtitan.experiments.monarch.tests.test_kill_and_heal")
"""


def write_assets(folder):
    """In place of those of a checkout."""
    words = [f"w{number}" for number in range(50)]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["<s>", "</s>", *words])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name in ("tokenizer", "c4_test"):
        (folder / name).mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    )
    lines = (json.dumps({"text": " ".join(words[n % 7 :: 1 + n % 3])}) for n in range(500))
    (folder / "c4_test/data.json").write_text("\n".join(lines))


@pytest.mark.titan04
def test_the_patch_applies_and_its_test_passes(new_job, warm_server, tmp_path):
    job, patch = new_job(), tmp_path / "monarch.patch"
    subprocess.run([sys.executable, ROOT / "tools" / "upstream_patch.py", patch], check=True)
    subprocess.run(["git", "init", "--quiet"], cwd=job.folder, check=True)
    subprocess.run(["git", "apply", "--whitespace=error", patch], cwd=job.folder, check=True)
    write_assets(job.folder / "tests" / "assets")
    script = tmp_path / "run_its_test.py"
    script.write_text(RUN_ITS_TEST)

    job.process = warm_server.fork(
        [sys.executable, str(script)], job.environment, job.folder, job.folder / "output"
    )
    assert "Ran 1 test" in job.finish().output
