"""Records run/ and final.safetensors on TorchTitan 0.3. Record again only after changing job.toml."""

import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "support"))
# Checkpoints hold the path of their run, so it says nothing of whoever records.
WORK = Path("/tmp/run")

if __name__ == "__main__":
    import hf_models
    from jobs import Job
    from release1_runs import write_text

    from torchtitan_monarch.cli import export

    WORK.mkdir()
    job = write_text(Job(WORK))
    shutil.copy(HERE / "job.toml", job.config)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "head_dim": 4, "num_hidden_layers": 1}
    hf_models.make(WORK / "model", "qwen3", tie_word_embeddings=True, **sizes)
    job.start().finish()
    export.main(str(job.run_dir), str(WORK / "out"))
    shutil.copy(WORK / "out/model.safetensors", HERE / "final.safetensors")
    shutil.rmtree(HERE / "run", ignore_errors=True)
    (first, *_) = sorted(job.run_dir.glob("checkpoint/step-*"), key=lambda path: int(path.name[5:]))
    for part in (first, job.run_dir / "pretrained"):
        shutil.copytree(part, HERE / "run" / part.relative_to(job.run_dir))
    shutil.rmtree(WORK)
