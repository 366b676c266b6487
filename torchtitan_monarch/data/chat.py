"""Turns conversations into tokens, of which only the assistant's count in the loss."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Protocol

import jinja2
import numpy as np

from torchtitan_monarch.data import documents
from torchtitan_monarch.errors import ConfigError

Message = dict[str, object]

# ShareGPT has its own names.
_ROLES = {"human": "user", "gpt": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


class Tokenizer(Protocol):
    """The part of a tokenizer that conversations need."""

    eos_id: int | None

    def encode(self, text: str, *, add_bos: bool, add_eos: bool) -> list[int]: ...

    def apply_chat_template(self, messages: list[Message], **variables: object) -> str: ...

    def get_vocab_size(self) -> int: ...


def clock_at(day: date | None) -> dict[str, object]:
    """Return the variables that make a template take the start of `day` for the present time."""
    return {} if day is None else {"strftime_now": day.strftime}


def tokenize(
    record: documents.Record, field: str, tokenizer: Tokenizer, day: date | None
) -> tuple[list[int], np.ndarray] | None:
    """Return the ids, and which of them count in the loss. Return None for a record with no conversation."""
    value = documents.field_of(record, field)
    if not value:
        return None
    if not isinstance(value, list):
        raise ConfigError(f'"{field}" is not a list of messages; write it as {_EXAMPLE}.')
    messages = [_message(each) for each in value]
    chat = _Chat(tokenizer, record.get("tools"), day)
    text = chat.render(messages)
    ids = chat.encode(text)
    counts = np.zeros(len(ids), bool)
    for first_char, end_char in chat.answers(messages, text):
        first = _num_shared(chat.encode(text[:first_char]), ids)
        end = _num_shared(chat.encode(text[:end_char]), ids)
        counts[first:end] = True
    if tokenizer.eos_id is not None and tokenizer.eos_id not in ids[-2:]:
        return [*ids, tokenizer.eos_id], np.append(counts, messages[-1]["role"] == "assistant")
    return ids, counts


def _num_shared(start: Sequence[object], whole: Sequence[object]) -> int:
    """Return the length of the common prefix."""
    if whole[: len(start)] == start:
        return len(start)
    pairs = enumerate(zip(start, whole, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), len(whole))


def _message(value: object) -> Message:
    if not isinstance(value, dict):
        raise ConfigError(f"a message is not an object; write them as {_EXAMPLE}.")
    # Parquet gives every message the fields of all, as nulls.
    message = {key: item for key, item in value.items() if item is not None}
    role = str(message.pop("from", message.get("role"))).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise ConfigError(f'a message has the role "{role}"; use one of: {", ".join(_KNOWN_ROLES)}.')
    if not value.keys() & {"content", "value", "tool_calls"}:
        raise ConfigError(f'a message has no "content"; write them as {_EXAMPLE}.')
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ConfigError(f"a message's content is not text; write them as {_EXAMPLE}.")
    return message | {"role": role, "content": content}


class _Chat:
    """A tokenizer's chat template, with the variables of one conversation."""

    def __init__(self, tokenizer: Tokenizer, tools: object, day: date | None) -> None:
        self._tokenizer = tokenizer
        self._variables: dict[str, object] = {
            name: getattr(tokenizer, name, None) or "" for name in ("bos_token", "eos_token")
        }
        self._variables |= clock_at(day)
        if tools:
            self._variables["tools"] = tools

    def render(self, messages: list[Message], *, is_prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=is_prompt, **self._variables
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ConfigError(
                f"the tokenizer's chat template refuses it ({error}); mend the messages."
            ) from None
        return documents.without_surrogates(text if is_prompt else text.rstrip("\n"))

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_bos=True, add_eos=False)
        # Many templates write the first token themselves.
        return ids[1:] if ids[:2] == [getattr(self._tokenizer, "bos_id", None)] * 2 else ids

    def answers(self, messages: list[Message], text: str) -> Iterator[tuple[int, int]]:
        """Yield each of the assistant's turns as a range of `text`, without heading and with end token."""
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or turn == 0:
                continue
            first = _num_shared(self.render(messages[:turn], is_prompt=True), text)
            through = self.render(messages[: turn + 1])
            if text.startswith(through):
                yield first, len(through)
                continue
            # Some templates write the last turn in another way than earlier ones, such as with its
            # reasoning. What follows the reasoning is the same.
            answer = str(message["content"]).rpartition("</think>")[2].strip()
            ending = through[through.rfind(answer) :] if answer and answer in through else None
            at = -1 if ending is None else text.find(ending, first)
            if ending is None or at < 0:
                raise ConfigError(
                    f"the chat template writes message {turn + 1} in another way once more follow, so its "
                    "place is unknown; end the conversation there, or use another template."
                )
            yield first, at + len(ending)
