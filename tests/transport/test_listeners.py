"""A listener outlasts a shortage of descriptors or threads in its process."""

import contextlib
import logging
import os
import resource
import socket
import threading

import pytest
from state_donors import Donor, joiner, make_block, same

from torchtitan_monarch import background, net
from torchtitan_monarch.access import handshake
from torchtitan_monarch.transport import TransferError
from torchtitan_monarch.transport.wire import purpose_of


@contextlib.contextmanager
def no_free_descriptor():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def no_free_thread():
    """No address space holds such a stack. Unlike RLIMIT_NPROC, this stops root too."""
    before = threading.stack_size(1 << 60)
    try:
        yield
    finally:
        threading.stack_size(before)


@pytest.fixture
def warned():
    """An event that is set when a listener reports a shortage."""
    event, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: event.set()
    net._warn_once.cache_clear()
    net.logger.addHandler(handler)
    yield event
    net.logger.removeHandler(handler)


@pytest.mark.parametrize("shortage", [no_free_descriptor, no_free_thread])
def test_a_donor_serves_again_after_a_shortage(shortage, warned, monkeypatch):
    monkeypatch.setattr(background, "_START_SECONDS", 0.1)
    source, target = make_block(0), make_block(1)
    with Donor(source, transport="tcp") as donor, socket.socket() as first, socket.socket() as second:
        with shortage():
            # An accept that is already waiting has its descriptor, so it takes two connections.
            first.connect(net.split_address(donor.address))
            second.connect(net.split_address(donor.address))
            if shortage is no_free_thread:  # Only a caller that has proved the token gets a thread.
                handshake.call(first, "secret", purpose_of(donor.address))
            assert warned.wait(60)
        joiner(donor.address, transport="tcp").fetch(target, set())
    assert same(source, target)


def test_a_connection_waits_for_a_free_descriptor(warned):
    with net.listen(net.LOOPBACK) as listener, socket.create_connection(listener.getsockname()) as client:
        with no_free_descriptor():
            assert net.accept(listener) is None
        assert warned.is_set()
        with net.accept(listener) as connection:
            assert connection.getpeername() == client.getsockname()


def test_a_thread_waits_for_a_free_place(monkeypatch):
    with contextlib.ExitStack() as shortage:
        shortage.enter_context(no_free_thread())
        pauses, has_run = [], threading.Event()
        monkeypatch.setattr(background.time, "sleep", lambda seconds: pauses.append(shortage.close()))
        background.start("late", has_run.set)
    assert pauses and has_run.wait(60)


def test_a_joiner_is_told_what_went_wrong_in_its_donor():
    def fail():
        raise OSError(12, os.strerror(12))

    with Donor(make_block(0), transport="tcp") as donor:
        donor.on_chunk = fail
        with pytest.raises(TransferError, match=r"the donor failed with .*Cannot allocate memory"):
            joiner(donor.address, transport="tcp").fetch(make_block(1), set())
