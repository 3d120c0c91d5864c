"""The key-value store behind init_method="roundel://", and the address at which any store listens.

Roundel itself needs none, but a process group with another back end does. So rank 0 serves one, and
the others connect at their first use: a job whose hosts cannot reach it fails only then.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import HashStore, Store, TCPStore

from roundel import _basics, _core
from roundel._objects import broadcast_object

_LOOPBACK = "127.0.0.1"
_TIME_TO_CONNECT = timedelta(seconds=30)

# Keeps the store alive, since PyTorch holds only the C++ part of one that is written in Python.
# PyTorch's default process group may outlive our shutdown(), so this belongs to the process.
_stores: list[Store] = []


def share_store() -> Store:
    """Start the store on rank 0, and return it or a client of it. It is collective."""
    if _basics.size() == 1:
        return HashStore()
    server = address = None
    if _basics.rank() == 0:
        is_one_host = _basics.local_size() == _basics.size()
        host = _LOOPBACK if is_one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
        server = _serve(is_one_host)
        address = host, server.port
    host, port = broadcast_object(address, 0, "init_process_group")
    _stores[:] = [server or _LazyClient(host, port)]
    return _stores[0]


def keep_on_loopback(create: Callable[..., Store]) -> Callable[..., Store]:
    """Wrap PyTorch's maker of stores, so that in a job on one host they listen on loopback only."""

    @functools.wraps(create)
    def create_on_loopback(
        hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any
    ) -> Store:
        # A store of another size may join this job to others, and torchrun serves its own.
        is_ours = _core.size_on_one_host() == world_size and "TORCHELASTIC_RUN_ID" not in os.environ
        if not is_ours or port == 0:
            return create(hostname, port, rank, world_size, *args, **kwargs)
        # PyTorch's store shares the server that this process already has on the port.
        server = None
        if rank == 0:
            with contextlib.suppress(OSError):  # the port is taken, perhaps by an earlier store
                server = _serve_on_loopback(port, multi_tenant=True)
        store = create(_LOOPBACK, port, rank, world_size, *args, **kwargs)
        del server
        return store

    return create_on_loopback


def _serve(is_one_host: bool) -> TCPStore:
    if is_one_host:
        return _serve_on_loopback(0)
    return TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)


def _serve_on_loopback(port: int, **options: Any) -> TCPStore:
    listener = socket.create_server((_LOOPBACK, port))  # TCPStore would listen on every interface
    port = listener.getsockname()[1]
    options |= {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return TCPStore(_LOOPBACK, port, is_master=True, **options)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.client, name)(*args)


class _LazyClient(Store):
    """A client of a TCPStore that connects at its first use."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__()
        self._address = host, port

    @functools.cached_property
    def client(self) -> TCPStore:
        client = TCPStore(*self._address, timeout=_TIME_TO_CONNECT)
        client.set_timeout(self.timeout)  # type: ignore[attr-defined]
        return client

    add = _forwarded("add")
    append = _forwarded("append")
    check = _forwarded("check")
    clone = _forwarded("clone")
    compare_set = _forwarded("compare_set")
    delete_key = _forwarded("delete_key")
    get = _forwarded("get")
    num_keys = _forwarded("num_keys")
    set = _forwarded("set")
    wait = _forwarded("wait")
