"""Each passing fault really strikes, and really passes. They change their whole process, so each gets one."""

import subprocess
import sys

import pytest

PRELUDE = """
import socket, sys, time
from pathlib import Path
from torchtitan_monarch.chaos import outages

folder, began = Path(sys.argv[1]), time.monotonic()

def works(call):
    try:
        call()
    except OSError:
        return False
    return True
"""
SCRIPTS = {
    "pause": "outages.pause(0.5)",
    "hold_the_gil": "outages.hold_the_gil(0.5)",
    "storage_stall": "outages.stall_storage(0.5, folder); (folder / 'file').write_text('x')",
    "full_disk": """
outages.fill_disk(0.5)
while not works(lambda: (folder / "file").write_text("x")):
    time.sleep(0.01)
""",
    "partition": """
listener = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(listener.getsockname())
receiver, _ = listener.accept()
outages.partition(0.5)
sender.sendall(b"x"), receiver.recv(1)
""",
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_it_holds_the_process_up_for_its_time_and_then_lets_go(kind, tmp_path):
    script = f"{PRELUDE}\n{SCRIPTS[kind]}\nprint(time.monotonic() - began)"
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert float(result.stdout or 0) >= 0.5, result.stderr
