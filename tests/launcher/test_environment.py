import os
import subprocess
import sys

SCRIPT = """
import ctypes, os, subprocess
from torchtitan_monarch.launcher.patches import environment

environment.allow_additions_beside_threads()
environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
os.environ["FIRST"] = "1"
being_read = ctypes.cast(ctypes.cast(environ, ctypes.c_void_p).value, ctypes.POINTER(ctypes.c_char_p))
size = len(os.environ) + 1
before = being_read[:size]
for number in range(200):
    os.environ[f"ADDED_{number}"] = str(number)
assert being_read[:size] == before, "a thread that began to read earlier would have found it changed"

os.environ["ADDED_0"] = "changed"
del os.environ["ADDED_1"]
os.environ["LAST"] = "a=b"
seen = subprocess.check_output(["env", "-0"], text=True).split("\\0")[:-1]
assert sorted(seen) == sorted(f"{name}={value}" for name, value in os.environ.items())
"""


def test_adding_variables_leaves_the_old_list_whole_and_reaches_children():
    subprocess.run([sys.executable, "-c", SCRIPT], env={"PATH": os.defpath}, check=True)
