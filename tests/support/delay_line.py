"""A switch that holds each packet for a while: python delay_line.py SECONDS DEVICE...

Not every kernel has netem. This makes a TUN device of each name, and passes a packet to the one
that the last byte of its address numbers, from 1. It ends when its input does.
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
LAST_BYTE_OF_DESTINATION = 19  # in an IPv4 header


def open_device(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def forward(devices, seconds):
    held = collections.deque()
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for source in select.select([0, *devices], [], [], timeout)[0]:
            if not (packet := os.read(source, 1 << 16)):
                return
            if packet[0] >> 4 == 4 and 0 < packet[LAST_BYTE_OF_DESTINATION] <= len(devices):
                held.append((time.monotonic() + seconds, packet))
        while held and held[0][0] <= time.monotonic():
            packet = held.popleft()[1]
            os.write(devices[packet[LAST_BYTE_OF_DESTINATION] - 1], packet)


if __name__ == "__main__":
    opened = list(map(open_device, sys.argv[2:]))
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # ranks that poll must not delay it
    print("made", flush=True)
    forward(opened, float(sys.argv[1]))
