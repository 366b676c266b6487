"""The built-in recipe's tokenizer as files that transformers loads."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from torchtitan_monarch.hf_models.files import TOKENIZER, TOKENIZER_CONFIG
from torchtitan_monarch.recipes.tokenizer import BOS_ID

_BOS, _EOS = "<|bos|>", "<|eos|>"
_CHAT_TEMPLATE = (
    "{% for each in messages %}<{{ each['role'] }}>{{ each['content'] }}</{{ each['role'] }}>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write(folder: Path) -> None:
    # The byte-level alphabet has each printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_BOS, _EOS])
    tokenizer.post_processor = processors.TemplateProcessing(f"{_BOS} $A", special_tokens=[(_BOS, BOS_ID)])
    tokenizer.save(str(folder / TOKENIZER))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _BOS,
        "eos_token": _EOS,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(config, indent=2))
