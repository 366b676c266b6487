"""A tokenizer that needs no files."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchtitan.components.tokenizer import BaseTokenizer

BOS_ID = 256
EOS_ID = 257


class ByteTokenizer(BaseTokenizer):
    """One token for each byte of UTF-8, and two that mark a document's start and end."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        """The tokenizer has no settings."""

    def __init__(self, config: Config | None = None, *, tokenizer_path: str | None = None) -> None:
        super().__init__()
        self.bos_id = BOS_ID
        self.eos_id = EOS_ID

    def encode(self, text: str, *, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        bos = [BOS_ID] if add_bos else []
        eos = [EOS_ID] if add_eos else []
        return [*bos, *text.encode(), *eos]

    def decode(self, token_ids: Iterable[int]) -> str:
        return bytes(token for token in token_ids if token < BOS_ID).decode(errors="replace")

    def apply_chat_template(self, messages: list[dict[str, str]], **variables: object) -> str:
        turns = "".join(f"<{each['role']}>{each['content']}</{each['role']}>" for each in messages)
        return f"{turns}<assistant>" if variables.get("add_generation_prompt") else turns

    def get_vocab_size(self) -> int:
        return EOS_ID + 1
