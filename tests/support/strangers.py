"""What someone with no secret can try at the sockets of a job that a test has started."""

import contextlib
import functools
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
from concurrent.futures import as_completed
from datetime import timedelta

import psutil

from torchtitan_monarch import net
from torchtitan_monarch.background import in_background

PATIENCE_SECONDS = 60
NONSENSE = (
    b"GET / HTTP/1.1\r\n\r\n",
    b"ttm\x01\xff\xff\xff\xff",
    b"\xff" * 100_000,
    b"{" * 100_000,
    b'{"purpose": ' + b"[" * 10_000 + b"\n",
    b'{"purpose": "\\ud800", "nonce": 1}\n',
    b'{"software": "torchtitan-monarch 0.1.0", "marker": "/", "preloader": "os:abort"}\n',
)

# It prints what becomes of a connection to each Unix socket, for a user who owns nothing.
AS_NOBODY = f"""
import os, socket, sys
os.setgroups([]), os.setgid(65534), os.setuid(65534)
for name in sys.argv[1:]:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout({PATIENCE_SECONDS})
        try:
            sock.connect(name.replace("@", chr(0), 1) if name[0] == "@" else name)
            print("answered" if sock.recv(1) else "refused")
        except PermissionError:
            print("refused")
"""


def connect(address):
    return socket.create_connection(net.split_address(address), PATIENCE_SECONDS)


def listeners(processes):
    """The TCP addresses and the Unix sockets' names at which these processes listen. None uses UDP."""
    tcp, unix = set(), set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("all"):
                if each.family == socket.AF_UNIX:
                    unix |= {each.laddr} - {""}
                elif each.status == psutil.CONN_LISTEN or each.type == socket.SOCK_DGRAM:
                    tcp.add(f"{each.laddr.ip}:{each.laddr.port}")
    return tcp, unix


def try_as_another_user(names):
    """Only root can be another user."""
    result = subprocess.run([sys.executable, "-c", AS_NOBODY, *names], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(zip(names, result.stdout.split(), strict=True))


def is_in_private_folder(path):
    while path != "/":
        path = os.path.dirname(path)
        if not os.stat(path).st_mode & 0o077:
            return True
    return False


def answer_to(address, data):
    """The first bytes that come back, once the stranger has said all that it has to say."""
    with connect(address) as sock, contextlib.suppress(ConnectionError):
        with contextlib.suppress(OSError):  # It may have been refused already.
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
        return sock.recv(1000)
    return b""


def is_gate(address):
    with contextlib.suppress(ValueError):
        return "refused" in json.loads(answer_to(address, b'{"purpose": "any", "nonce": "0"}\n'))
    return False


def is_store(address):
    """Torch's store sends a ping's number back, after a caller has sent its magic number."""
    return answer_to(address, struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 4711)) == struct.pack("<I", 4711)


def is_lighthouse(address):
    with connect(address) as sock, contextlib.suppress(OSError):
        sock.settimeout(PATIENCE_SECONDS)
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return b"Lighthouse" in sock.makefile("rb").read()
    return False


def speaks_tls(address):
    """A TLS server answers other bytes with an alert, which is a record of type 21."""
    return answer_to(address, b"\x00" * 64).startswith(b"\x15\x03")


def is_admitted_by_tls(address, certificates=None):
    """`certificates` are Monarch's variables. A refusal is an alert that follows the handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if certificates:
        context.load_cert_chain(certificates["HYPERACTOR_TLS_CERT"], certificates["HYPERACTOR_TLS_KEY"])
    try:
        with context.wrap_socket(connect(address)) as sock:
            sock.sendall(b"\x00" * 64)  # This is no message of Monarch's, so it hangs up either way.
            sock.recv(1)
    except ssl.SSLError as error:
        return "ALERT" not in str(error.reason)
    except ConnectionError:
        pass
    return True


def values_in_store(address):
    from torch.distributed import TCPStore

    store = TCPStore(*net.split_address(address), timeout=timedelta(seconds=PATIENCE_SECONDS))
    return b"".join(store.multi_get(store.list_keys()))


def classify(addresses):
    """Each TCP listener's kind. Gloo never answers, but puts its port in a store. The others answer."""
    probes = {"gate": is_gate, "TLS": speaks_tls, "Rendezvous store": is_store, "Lighthouse": is_lighthouse}

    def ask(address):
        return next((kind for kind, probe in probes.items() if probe(address)), "unknown")

    asked = {in_background("probe", functools.partial(ask, address)): address for address in addresses}
    kinds = {}
    for answer in as_completed(asked):
        kinds[asked[answer]] = answer.result()
        if answer.result() == "Rendezvous store":
            published = values_in_store(asked[answer])
            for address in addresses - kinds.keys():
                host, port = net.split_address(address)
                if port.to_bytes(2) + socket.inet_aton(host) in published:
                    kinds[address] = "Gloo"
        if kinds.keys() == addresses:
            return kinds


def pester(address, held, num_silent):
    """Sends nonsense, and leaves silent connections open until the `ExitStack` that is `held` closes."""
    for data in NONSENSE:
        with contextlib.suppress(ConnectionError):
            held.enter_context(connect(address)).sendall(data)
    for _ in range(num_silent):
        held.enter_context(connect(address))
