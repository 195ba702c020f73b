import socket

import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No data test can reach a publisher, directly or through a proxy."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to contact {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
