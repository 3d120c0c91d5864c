"""The sockets on which a rank and the launcher's processes above it listen, as `ss` lists them."""

import ipaddress
import os
import re
import subprocess
from pathlib import Path

PROGRAM = """
import roundel.numpy as hvd
from support.listening import report
hvd.init()
report()
hvd.barrier()
"""


def report() -> None:
    """Print the addresses that are not loopback. Under plain mpirun, only the rank's count."""
    processes = [os.getpid()]
    while "_ROUNDEL_STARTER" in Path(f"/proc/{processes[-1]}/environ").read_text("latin-1"):
        status = Path(f"/proc/{processes[-1]}/stat").read_text()
        processes.append(int(status.rpartition(")")[2].split()[1]))
    listing = subprocess.run(["ss", "-Hltunp"], capture_output=True, text=True, check=True).stdout
    hosts = [
        line.split()[4].rpartition(":")[0].strip("[]").replace("*", "::")
        for line in listing.splitlines()
        if set(map(int, re.findall(r"pid=(\d+)", line))) & set(processes)
    ]
    print("open:", [host for host in hosts if not ipaddress.ip_address(host).is_loopback])
