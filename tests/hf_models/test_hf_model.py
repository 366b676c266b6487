"""`[base] hf_model`: TorchTitan computes what transformers does, or the model is refused."""

import json
import shutil

import hf_models
import pytest
import torch
from safetensors.torch import load_file, save_file
from titan_models import TOKENS, config_of, logits, save_run, start

from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.cli import export
from torchtitan_monarch.errors import ConfigError

pytestmark = [pytest.mark.main, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA_ROPE = {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 6.0, **SCALED}
YARN = {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 2.0, **SCALED}
MODELS = {
    "llama": {"rms_norm_eps": 1e-2, "num_key_value_heads": 4, "head_dim": 8},
    "llama, tied and scaled": {"tie_word_embeddings": True, "rope_parameters": LLAMA_ROPE},
    "qwen3 in bfloat16 shards": {"family": "qwen3", "dtype": torch.bfloat16, "shard_size": "20KB"},
    "qwen3, tied with yarn": {
        "family": "qwen3",
        "tie_word_embeddings": True,
        "rope_parameters": YARN | {"attention_factor": 1.0},
    },
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return hf_models.make(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a model")


def start_from(folder, *flags):
    return start(config_of(folder.parent, "--base.hf_model", folder, *flags))


def assert_computes_as(model, folder):
    expected = hf_models.load(folder)(TOKENS[None]).logits[0]
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_transformers_and_the_export_has_the_same_weights(name, tmp_path):
    folder = hf_models.make(tmp_path / "model", **MODELS[name])
    model, config = start_from(folder)
    assert_computes_as(model, folder)

    save_run(config, model, 1)
    assert export.main(config.dump_folder, str(tmp_path / "out")) == 0
    assert_computes_as(model, tmp_path / "out")
    weights = [hf_models.load(each).state_dict() for each in (folder, tmp_path / "out")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_files_as_older_tools_and_editors_save_them_give_the_same_model(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {key: value for key, value in LLAMA_ROPE.items() if key != "rope_theta"}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 300, "rope_scaling": scaling}))
    expected = shutil.copytree(folder, folder.parent / "expected")
    (folder / "config.json").write_text((expected / "config.json").read_text() + "\r\n", "utf-8-sig")
    weights = load_file(expected / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(weights, folder / "model.safetensors")
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    hf_models.edit(folder / "tokenizer.json", truncation=cut)
    hf_models.edit(folder / "tokenizer_config.json", eos_token=None)
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')

    model, config = start_from(folder)
    assert_computes_as(model, expected)
    tokenizer = config.tokenizer.build(tokenizer_path=config.hf_assets_path)
    ids = tokenizer.encode(hf_models.TEXT, add_bos=True, add_eos=True)
    assert (ids[0], tokenizer.decode(ids[1:-1]), ids[-1]) == (0, hf_models.TEXT, 1)


def test_with_no_recipe_the_rate_suits_a_trained_model_and_tables_still_win(folder, original):
    config = config_of(folder.parent, "--base.hf_model", folder, "--hf_assets_path", original)
    assert queries.optimizer_groups(config)[0].settings["lr"] == 2e-5
    assert start(config)[1].hf_assets_path == str(original)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "it is GPT2LMHeadModel"),
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "it is Qwen3MoeForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "it is LlamaForSequenceClassification"),
        ({"attention_bias": True}, "attention_bias = true"),
        ({"attention_dropout": 0.1}, "attention_dropout = 0.1"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'of type "linear"'),
        ({"rope_parameters": YARN}, "attention_factor"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "missing required field `factor`"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"max_position_embeddings": 64}, "lower training.seq_len from 128"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(48, 32\)"),
        ({"num_hidden_layers": 1}, "a weight model.layers.1.*no place"),
        ({"tie_word_embeddings": False}, "calls for a weight lm_head.weight"),
    ],
)
def test_a_config_that_is_not_mapped_is_refused_by_name(folder, changes, message):
    hf_models.edit(folder / "config.json", **changes)
    with pytest.raises(ConfigError, match=f"base.hf_model .*a model: .*{message}"):
        start_from(folder)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b"{,}", "not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "call save_pretrained"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, name, data, message):
    (folder / name).write_bytes(data) if data else (folder / name).unlink()
    with pytest.raises(ConfigError, match=message):
        start_from(folder)


def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": torch.zeros(320, 32)}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(ConfigError, match="set tie_word_embeddings to false"):
        start_from(folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--base.flavor=tiny"], "both choose the model"),
        (["--parallelism.tensor_parallel_degree=4"], "tensor_parallel_degree.* must divide"),
        (
            ["--parallelism.pipeline_parallel_degree=2", "--training.disable_cuda_graphs"],
            "embeddings are tied|Weight tying",
        ),
        (["--base.hf_model=./absent"], "absent is not a folder"),
    ],
)
def test_a_job_that_does_not_suit_the_model_is_refused(folder, flags, message):
    with pytest.raises(ConfigError, match=message):
        start_from(folder, *flags)


def test_a_name_comes_from_the_cache_and_a_resume_needs_no_cache(original, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "cache"))
    flags = ("--base.hf_model=someone/tiny", "--fault_tolerance.enable")
    with pytest.raises(ConfigError, match=r"someone/tiny: it is not a folder .* cannot be fetched"):
        config_of(tmp_path, *flags)

    shutil.copytree(original, cache / "models--someone--tiny/snapshots" / (commit := "a" * 40))
    (cache / "models--someone--tiny/refs").mkdir()
    (cache / "models--someone--tiny/refs/main").write_text(commit)
    model, config = start(config_of(tmp_path, *flags))
    assert_computes_as(model, original)

    save_run(config, model, 1)
    shutil.rmtree(cache)
    # Its config is built, and were its checkpoint to vanish, it would not train on random weights.
    with pytest.raises(ConfigError, match="checkpoints have gone"):
        start(config_of(tmp_path, *flags))
