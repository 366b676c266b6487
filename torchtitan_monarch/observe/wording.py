"""Turns figures, log text and failures' details into what a person reads."""

import re
from pathlib import PurePosixPath

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_MODULE_LIST = re.compile(r" ?(Last error: )?Extension modules: .*")
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):", re.MULTILINE)
_DUMP = re.compile(r"^(rank \d+:$|Fatal Python error: |(Current t|T)hread 0x)", re.MULTILINE)
_FATAL = re.compile(r"^Fatal Python error: .*", re.MULTILINE)
_CRASHED_RANK = re.compile(r"^rank (\d+):\nFatal Python error", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)', re.MULTILINE)
_MAX_GIST = 200


def printable(text: str) -> str:
    """Return the text without escape sequences, and with a space for any control character but newline."""
    text = _ESCAPE_SEQUENCE.sub("", text)
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def one_line(text: str, limit: int = 2000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def closing_line(ending: str) -> str:
    """Return the line that ends a replica's log under torchrun. `logs --follow` waits for that line."""
    return f"The job has {ending}."


def duration(seconds: float) -> str:
    if seconds < 0.995:
        return f"{seconds:.2f} s"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def speed(tokens_per_second: float, mfu: float | None) -> str:
    text = f"{tokens_per_second:,.0f} tokens/s"
    return text if mfu is None else f"{text}, MFU {percent(mfu)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


# A failure's detail is free text, and then perhaps a traceback or a dump of stacks.


def readable(detail: str) -> str:
    """Return a detail without control characters, and without the list of modules that ends a dump."""
    return _MODULE_LIST.sub("", printable(detail))


def has_traceback(detail: str) -> bool:
    return _TRACEBACK.search(detail) is not None


def gist(detail: str) -> str:
    """Return one short line: the text's first line, with the exception or the fatal line and top frame."""
    words, error = _split(readable(detail))
    return _join(one_line(words.partition("\n")[0], _MAX_GIST), error)


def brief(detail: str) -> str:
    """Return one line as `gist` does, but with all of the free text."""
    words, error = _split(readable(detail))
    return _join(one_line(words), error)


def raised_at(detail: str) -> str:
    """Return the innermost frame of a traceback."""
    frames = list(_FRAME.finditer(_last_traceback(readable(detail))))
    return _describe(frames[-1]) if frames else ""


def crashed_rank(detail: str) -> int | None:
    match = _CRASHED_RANK.search(detail)
    return int(match[1]) if match else None


def _join(words: str, error: str) -> str:
    return f"{words.removesuffix(':')}: {error}" if words and error else words or error


def _split(detail: str) -> tuple[str, str]:
    """Return the free text, and one line for the stacks after it."""
    traceback = _TRACEBACK.search(detail)
    dump = _DUMP.search(detail)
    start = min((match.start() for match in (traceback, dump) if match), default=len(detail))
    words = detail[:start].strip()
    if traceback and not _FATAL.search(detail):
        return words, _exception(_last_traceback(detail))
    return words, _crash(detail[start:])


def _last_traceback(detail: str) -> str:
    starts = [match.start() for match in _TRACEBACK.finditer(detail)]
    return detail[starts[-1] :] if starts else ""


def _exception(traceback: str) -> str:
    lines = [line for line in traceback.splitlines()[1:] if line.strip() and not line.startswith(" ")]
    return one_line(lines[0], _MAX_GIST) if lines else ""


def _crash(dump: str) -> str:
    fatal = _FATAL.search(dump)
    # The dump calls the thread that crashed "Current thread". If a library's own thread crashed, it has none.
    own_rank = re.split(r"^rank \d+:$", dump[fatal.start() :], flags=re.MULTILINE)[0] if fatal else dump
    frame = _FRAME.search(own_rank.partition("Current thread")[2].partition("\n\n")[0])
    parts = [one_line(fatal[0], _MAX_GIST) if fatal else "", f"at {_describe(frame)}" if frame else ""]
    return ", ".join(filter(None, parts))


def _describe(frame: re.Match[str]) -> str:
    path = "/".join(PurePosixPath(frame[1]).parts[-2:]).lstrip("/")
    return one_line(f"{path}:{frame[2]} in {frame[3]}", _MAX_GIST)
