"""Finds what matters in a failure's detail: free text, then perhaps a traceback or a dump of stacks."""

import re
from pathlib import PurePosixPath

from torchtitan_monarch.observe.wording import one_line, printable

_MODULE_LIST = re.compile(r" ?(Last error: )?Extension modules: .*")
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):", re.MULTILINE)
_DUMP = re.compile(r"^(rank \d+:$|Fatal Python error: |(Current t|T)hread 0x)", re.MULTILINE)
_FATAL = re.compile(r"^Fatal Python error: .*", re.MULTILINE)
_CRASHED_RANK = re.compile(r"^rank (\d+):\nFatal Python error", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)', re.MULTILINE)
_MAX_GIST = 200


def readable(detail: str) -> str:
    """Without control characters, and without the list of modules that ends a crash's dump."""
    return _MODULE_LIST.sub("", printable(detail))


def has_traceback(detail: str) -> bool:
    return _TRACEBACK.search(detail) is not None


def gist(detail: str) -> str:
    """One short line: the first of the text, with the exception, or the fatal line and the top frame."""
    words, error = _split(readable(detail))
    return _join(one_line(words.partition("\n")[0], _MAX_GIST), error)


def brief(detail: str) -> str:
    """As `gist`, with all of the text."""
    words, error = _split(readable(detail))
    return _join(one_line(words), error)


def raised_at(detail: str) -> str:
    """The innermost frame of a traceback."""
    frames = list(_FRAME.finditer(_last_traceback(readable(detail))))
    return _describe(frames[-1]) if frames else ""


def crashed_rank(detail: str) -> int | None:
    match = _CRASHED_RANK.search(detail)
    return int(match[1]) if match else None


def _join(words: str, error: str) -> str:
    return f"{words.removesuffix(':')}: {error}" if words and error else words or error


def _split(detail: str) -> tuple[str, str]:
    """The free text, and one line for the stacks after it."""
    traceback, dump = _TRACEBACK.search(detail), _DUMP.search(detail)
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
    # Only the thread that crashed is named so. None is if a library's own thread did.
    own_rank = re.split(r"^rank \d+:$", dump[fatal.start() :], flags=re.MULTILINE)[0] if fatal else dump
    frame = _FRAME.search(own_rank.partition("Current thread")[2].partition("\n\n")[0])
    parts = [one_line(fatal[0], _MAX_GIST) if fatal else "", f"at {_describe(frame)}" if frame else ""]
    return ", ".join(filter(None, parts))


def _describe(frame: re.Match[str]) -> str:
    path = "/".join(PurePosixPath(frame[1]).parts[-2:]).lstrip("/")
    return one_line(f"{path}:{frame[2]} in {frame[3]}", _MAX_GIST)
