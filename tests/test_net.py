"""A port that is chosen in one process and served by another must not be taken in between."""

import contextlib
import socket

import pytest

from torchtitan_monarch import net


def test_a_reserved_port_is_given_to_nobody_else():
    """Ports that had only been found free would be drawn again about thirty times."""
    with contextlib.ExitStack() as held:
        reserved = {held.enter_context(net.reserve_port(net.LOOPBACK)).getsockname() for _ in range(200)}
        assert len(reserved) == 200
        for _ in range(2000):
            with net.listen(net.LOOPBACK) as other:
                assert other.getsockname() not in reserved


def test_a_reserved_port_answers_only_while_its_server_runs():
    with net.reserve_port(net.LOOPBACK) as holder:
        address = holder.getsockname()
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            with (
                socket.create_server(address) as server,
                socket.create_connection(address) as client,
                server.accept()[0] as connection,
            ):
                assert connection.getpeername() == client.getsockname()
