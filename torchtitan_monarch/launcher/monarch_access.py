"""Keeps strangers away from Monarch, whose every socket can run code.

Monarch 0.7 listens in three ways, and each needs its own defence:

- Between hosts, on TCP. There it speaks mutual TLS, under an authority that belongs to one job.
- On Unix sockets in a folder. That folder goes inside one that only the user can enter.
- On abstract Unix sockets, which have no permissions. `patches/monarch_sockets.py` checks the caller.
"""

import datetime
import ipaddress
import os
from pathlib import Path

from torchtitan_monarch.access.handshake import sign


def authority_key(secret: str, job: str) -> bytes:
    """Return the private key of a job's authority. Each end of a lease derives it, so it is never sent."""
    return sign(secret, "Monarch's certificate authority", job)


def write_certificates(folder: Path, key: bytes, host: str) -> dict[str, str]:
    """Write a certificate for the IP address `host` in a private folder. Returns Monarch's variables."""
    from cryptography import x509  # A local job never needs it.
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    authority = Ed25519PrivateKey.from_private_bytes(key)
    own_key = Ed25519PrivateKey.generate()

    def certify(name: str, subject: Ed25519PrivateKey, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=job"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=subject.public_key(),
            serial_number=x509.random_serial_number(),
            # The authority ends with its job, so neither a long job nor a wrong clock need matter.
            not_valid_before=datetime.datetime(1970, 1, 2),
            not_valid_after=datetime.datetime(9999, 1, 1),
        )
        certificate = builder.add_extension(extension, critical=True).sign(authority, None)
        return certificate.public_bytes(Encoding.PEM)

    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    files = {
        "HYPERACTOR_TLS_CA": certify("job", authority, x509.BasicConstraints(ca=True, path_length=0)),
        "HYPERACTOR_TLS_CERT": certify("host", own_key, names),
        "HYPERACTOR_TLS_KEY": own_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    }
    variables = {}
    for variable, contents in files.items():
        path = folder / f"{variable.rpartition('_')[2].lower()}.pem"
        path.touch(mode=0o600)
        path.write_bytes(contents)
        variables[variable] = str(path)
    return variables


def keep_sockets_in(folder: Path) -> None:
    """Have Monarch make its folder of sockets, which anyone may enter, inside a private folder."""
    os.environ["XDG_RUNTIME_DIR"] = str(folder)
