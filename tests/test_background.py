"""No thread of the package ends in silence."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from torchtitan_monarch import background

PACKAGE = Path(background.__file__).parent


@pytest.fixture
def warnings(monkeypatch):
    recorded = []
    monkeypatch.setattr(background, "on_warning", recorded.append)
    return recorded


def test_an_error_is_logged_and_becomes_a_warning(warnings, caplog):
    background.start("sums", lambda: 1 / 0).join()
    assert warnings == ["The thread \"sums\" has ended with ZeroDivisionError('division by zero')."]
    assert "Traceback" in caplog.text


def test_a_loop_starts_again_and_reports_a_repeated_error_once(warnings):
    errors = [KeyError("second"), OSError("first"), OSError("first")]

    def work():
        if errors:
            raise errors.pop()

    background.keep_running("loop", work).join()
    assert not errors
    assert len(warnings) == 2 and "first" in warnings[0] and "second" in warnings[1]


@pytest.mark.parametrize("setup", ["pass", "background.on_failure = lambda name, error: [][0]"])
def test_a_vital_thread_ends_a_process_that_cannot_report_it(setup):
    script = (
        f"from torchtitan_monarch import background; {setup}; "
        "background.start_vital('sums', lambda: 1 / 0).join(); print('went on')"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "")
    assert '"sums" has failed' in process.stderr and "ZeroDivisionError" in process.stderr


def called_name(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def test_every_thread_is_started_so_that_its_error_is_seen():
    """Use `background`, or read the future that `in_background` returns."""
    unwatched = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "background.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            drops_future = isinstance(node, ast.Expr) and called_name(node.value) == "in_background"
            if drops_future or called_name(node) in ("Thread", "Timer"):
                unwatched.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert not unwatched
