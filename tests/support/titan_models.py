"""TorchTitan's models in this process, on either release, and run folders that hold one."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from checkpoint_files import layout_with, manifest_with

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.store import descriptions, files
from torchtitan_monarch.store.schemas import MANIFEST

TOKENS = torch.randint(258, (128,), generator=torch.Generator().manual_seed(0))


def config_of(folder, *flags):
    (path := folder / "job.toml").write_text(f'dump_folder = "{folder / "run"}"\n')
    return config_registry.load(str(path), [str(flag) for flag in flags])


def build(model_config):
    """A plain module, with its random weights."""
    if is_0_4():
        model_config.local_compile_regions = []
    model = model_config.build()
    with torch.no_grad():
        model.init_weights()
    return model.requires_grad_(False)


def start(config):
    """The model that a new job starts with, and the config that its ranks get."""
    from torchtitan_monarch.adapters.titan.pretrained import job
    from torchtitan_monarch.adapters.titan.pretrained.titan_model import TitanModel

    config = job.prepare(config)
    model = build(as_0_4(config).model)
    TitanModel([model]).load_pretrained()
    return model, config


def logits(model, tokens=TOKENS):
    positions = torch.arange(len(tokens))
    if is_0_4():
        return model(tokens, positions, model._get_attention_metadata(positions=positions))
    return model(tokens[None], positions[None], model.get_attention_masks(positions[None]))[0]


def save_run(config, model, step, epoch=1):
    """What a job leaves for `export`. Returns the checkpoint."""
    from torchtitan_monarch.adapters.titan.pretrained.titan_model import TitanModel

    run_dir = Path(config.dump_folder)
    dcp.save(model.state_dict(), checkpoint_id=(path := run_dir / f"checkpoint/step-{step}"), no_dist=True)
    shape = layout_with(semi_sync_method="none", sync_steps=1)
    checksums = {each.name: files.checksum(each) for each in path.iterdir()}
    manifest = manifest_with(step=step, epoch=epoch, layout=shape, files=checksums)
    (path / MANIFEST).write_bytes(manifest.encode())
    tokenizer = config.tokenizer.build(tokenizer_path=config.hf_assets_path)
    descriptions.keep(run_dir, epoch, TitanModel([model], tokenizer).describe)
    return path
