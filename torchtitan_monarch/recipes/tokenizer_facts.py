"""What preparing text needs from a TorchTitan tokenizer beyond its interface."""

import functools
from datetime import date
from pathlib import Path

import xxhash
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer

from torchtitan_monarch.data import chat
from torchtitan_monarch.errors import ConfigError

_PROBE = "The 1,234 naïve façades weren't\tTHERE.\n\n    def f(x): return x**2  # 漢字 Привет 🙂"
_PROBE_CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@functools.lru_cache(maxsize=4)
def digest(tokenizer: BaseTokenizer, *, is_chat: bool, day: date | None) -> str:
    """Differs between tokenizers that give other ids. One with no files is known by what it does."""
    facts = [type(tokenizer).__qualname__, tokenizer.get_vocab_size(), encode_all(tokenizer, [_PROBE])]
    if isinstance(tokenizer, HuggingFaceTokenizer):
        facts.append(tokenizer.tokenizer.to_str())
        facts += _settings_files(tokenizer)
    if is_chat:
        facts.append(_render_probe(tokenizer, day))
    if day is not None:
        facts.append(day.isoformat())
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def writes_date(tokenizer: BaseTokenizer) -> bool:
    """Return whether the chat template may read the clock. It may do so only for some conversations."""
    files = _settings_files(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else []
    if any(b"strftime_now" in content for content in files if content):
        return True
    return _render_probe(tokenizer, date(2001, 1, 1)) != _render_probe(tokenizer, date(2002, 2, 2))


def _settings_files(tokenizer: HuggingFaceTokenizer) -> list[bytes | None]:
    names = ("tokenizer_config.json", tokenizer.CHAT_TEMPLATE_FILE)
    paths = [Path(tokenizer.tokenizer_path, name) for name in names]
    return [path.read_bytes() if path.is_file() else None for path in paths]


def _render_probe(tokenizer: BaseTokenizer, day: date | None) -> str:
    try:
        return tokenizer.apply_chat_template(_PROBE_CHAT, bos_token="", eos_token="", **chat.clock_at(day))
    except ValueError:
        raise ConfigError(
            'format = "chat" needs a chat template, and the tokenizer has none; '
            "put a chat_template.jinja in hf_assets_path."
        ) from None


def encode_all(tokenizer: BaseTokenizer, texts: list[str]) -> list[list[int]]:
    """`encode` of each text, with both marks. Hugging Face's tokenizer does it on every core."""
    if type(tokenizer) is not HuggingFaceTokenizer:
        return [tokenizer.encode(text, add_bos=True, add_eos=True) for text in texts]
    bos = [] if tokenizer.hf_adds_bos or tokenizer.bos_id is None else [tokenizer.bos_id]
    eos = [] if tokenizer.hf_adds_eos or tokenizer.eos_id is None else [tokenizer.eos_id]
    return [bos + encoding.ids + eos for encoding in tokenizer.tokenizer.encode_batch_fast(texts)]
