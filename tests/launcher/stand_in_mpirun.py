"""An mpirun whose few processes each play many supervisors, and start no rank.

They speak the protocol of launcher/job/protocol.hpp over loopback. Each supervisor prints its
GROUP_RANK and then as many more lines as STAND_IN_LINES says, and prints each signal that it gets.
SIGUSR2 makes the rank STAND_IN_FAILING exit with 7, and SIGTERM makes every rank exit with 0.
"""

import os
import re
import resource
import selectors
import signal
import socket
import struct
import sys

HEADER = struct.Struct("!cI")
PADDING = "x" * 1000


def packed(**fields):
    """A MessagePack map of numbers, booleans and short text."""
    body = bytes([0x80 + len(fields)])
    for name, value in fields.items():
        body += bytes([0xA0 + len(name)]) + name.encode()
        if isinstance(value, bool):
            body += b"\xc3" if value else b"\xc2"
        elif isinstance(value, int):
            body += b"\xce" + value.to_bytes(4, "big")
        else:
            body += bytes([0xC4, len(value)]) + value.encode()
    return body


class Supervisor:
    def __init__(self, rank, port):
        self.rank = rank
        self.socket = socket.socket()
        # One address has fewer ephemeral ports than a large job has ranks.
        self.socket.bind((f"127.0.1.{1 + rank // 1000}", 0))
        # To wait here for room in the backlog would hold up the supervisors that have been greeted.
        self.socket.setblocking(False)
        self.socket.connect_ex(("127.0.0.1", port))
        self.socket.setblocking(True)

    def send(self, kind, body=b""):
        self.socket.sendall(HEADER.pack(kind, len(body)) + body)

    def print(self, line):
        self.send(b"O", f"{line}\n".encode())

    def exit(self, code=0, signal=0):
        self.send(b"X", packed(code=code, signal=signal, was_interrupted=False))
        self.socket.shutdown(socket.SHUT_WR)
        self.send = lambda *_: None
        self.exit = lambda **_: None

    def say_hello(self, size, secret):
        self.send(b"P", secret.encode())
        version = os.environ["STAND_IN_VERSION"]
        place = {"rank": self.rank, "size": size, "host": f"n{self.rank // 6}", "free_port": 1}
        hardware = {"gpus": 0, "numa_nodes": 1, "cores": 1, "lacks_shared_folder": False}
        self.send(b"H", packed(version=version, **place, **hardware))

    def start(self, body):
        found = re.search(b"GROUP_RANK\xc4(.)", body, re.DOTALL)
        self.print(f"host {body[found.end() :][: found[1][0]].decode()}")
        for line in range(int(os.environ.get("STAND_IN_LINES", 0))):
            self.print(f"{line} {PADDING}")

    def take_signal(self, number):
        if number == signal.SIGUSR2:
            if self.rank == int(os.environ["STAND_IN_FAILING"]):
                self.send(b"E", b"out of luck\n")
                self.exit(code=7)
        elif number != signal.SIGCONT:
            self.print(signal.Signals(number).name)
            if number == signal.SIGTERM:
                self.exit(code=0)

    def serve(self, size, secret):
        """Acts on one message. Returns false if the launcher has closed the connection."""
        header = self.socket.recv(HEADER.size, socket.MSG_WAITALL)
        if not header:
            return False
        kind, length = HEADER.unpack(header)
        body = self.socket.recv(length, socket.MSG_WAITALL)
        if kind == b"G":
            self.say_hello(size, secret)
        elif kind == b"S":
            self.start(body)
        elif kind == b"K":
            self.take_signal(body[0])
        elif kind == b"W":
            self.print("wound down")
            self.exit(signal=signal.SIGTERM)
        return True


def play(ranks, size):
    _, secret, port, *_ = os.environ["_ROUNDEL_INVITATION"].split("/")
    selector = selectors.DefaultSelector()

    def serve(timeout):
        for key, events in selector.select(timeout):
            if events == selectors.EVENT_WRITE:
                key.data.send(b"C")
                selector.modify(key.fileobj, selectors.EVENT_READ, key.data)
                continue
            try:
                is_connected = key.data.serve(size, secret)
            except ConnectionError:
                is_connected = False
            if not is_connected:
                selector.unregister(key.fileobj)

    for rank in ranks:
        supervisor = Supervisor(rank, int(port))
        selector.register(supervisor.socket, selectors.EVENT_WRITE, supervisor)
        serve(0)
    while selector.get_map():
        serve(None)


def main():
    if sys.argv[1] == "--version":
        print("mpirun (Open MPI) 4.1")
        return 0
    size = int(sys.argv[sys.argv.index("-np") + 1])
    processes = 1 + size // (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 16)
    for first in range(processes):
        if os.fork() == 0:
            play(range(first, size, processes), size)
            os._exit(0)
    statuses = [os.wait()[1] for _ in range(processes)]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
