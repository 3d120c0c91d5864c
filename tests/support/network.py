"""Hosts made of network, UTS and mount namespaces, joined by veth. They go with their processes."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from support import launch


class Network:
    """host0, host1 and so on, at 10.77.0.1, 10.77.0.2 and so on. They share the file system."""

    def __init__(self, folder, holders):
        self.folder = folder
        self.names = [f"host{index}" for index in range(len(holders))]
        self._holders = dict(zip(self.names, holders, strict=True))

    def on(self, host, *command):
        entry = "nsenter", "--target", self._holders[host].pid, "--net", "--uts", "--mount"
        return [*entry, f"--wd={launch.ROOT}", *command]

    def environment(self, **variables):
        """For a launcher that is to reach the hosts with what it takes for ssh."""
        path = launch.with_first_on_path(self.folder)
        return launch.unaided(**{"PATH": path, "OMPI_MCA_btl_tcp_if_include": None, **variables})

    def set_login_variables(self, host, **variables):
        (self.folder / host).write_text(" ".join(f"{k}={v}" for k, v in variables.items()))

    @contextlib.contextmanager
    def cut_off(self, host):
        """Its packets vanish, as when a cable is pulled at the switch."""
        self._shell("host0", f"ip link set to-{host} nomaster")
        try:
            yield
        finally:
            self._shell("host0", f"ip link set to-{host} master net0")

    @contextlib.contextmanager
    def cut_between(self, one, other):
        """Both still reach the other hosts."""
        isolate = "bridge link set dev to-{} isolated {}".format
        self._shell("host0", f"{isolate(one, 'on')}; {isolate(other, 'on')}")
        try:
            yield
        finally:
            self._shell("host0", f"{isolate(one, 'off')}; {isolate(other, 'off')}")

    def limit_rate(self, bits_per_second):
        """In both directions of each link. A burst holds one of TCP's largest segments or so."""
        shaper = f"root tbf rate {bits_per_second}bit burst 128kb latency 20ms"
        for name in self.names[1:]:
            self._shell("host0", f"tc qdisc add dev to-{name} {shaper}")
            self._shell(name, f"tc qdisc add dev net0 {shaper}")

    @contextlib.contextmanager
    def delayed(self, seconds):
        """A second network, on which a packet takes that long. Yields the name of its devices."""
        ports = [f"slow-{name}" for name in self.names]
        switch = sys.executable, Path(__file__).with_name("delay_line.py"), seconds, *ports
        with launch.start(self.on("host0", *switch), stdin=subprocess.PIPE) as process:
            answer = process.stdout.readline()
            launch.need(answer == "made\n", f"TUN devices ({answer.strip()})")
            for number, (name, port) in enumerate(zip(self.names, ports, strict=True), 1):
                self._shell(
                    "host0", f"ip link set {port} netns {self._holders[name].pid} name slow"
                )
                self._shell(name, f"ip address add 10.78.0.{number}/24 dev slow")
                self._shell(name, "ip link set slow up")
            yield "slow"

    def ssh_calls(self):
        return (self.folder / "calls").read_text()

    def _connect(self):
        addresses = {name: f"10.77.0.{index + 1}" for index, name in enumerate(self.names)}
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        # Without an address it borrows a port's, and then hears that port even when it is cut off.
        self._shell("host0", "ip link add net0 address 02:77:00:00:00:01 type bridge")
        for name in self.names[1:]:
            far_end = f"peer name net0 netns {self._holders[name].pid}"
            self._shell("host0", f"ip link add to-{name} up master net0 type veth {far_end}")
        for name, address in addresses.items():
            self._shell(
                name,
                f"hostname {name}; mount --bind {self.folder}/hosts /etc/hosts; "
                "mount -t tmpfs none /dev/shm; ip link set lo up; "
                f"ip address add {address}/24 dev net0; ip link set net0 up",
            )
            self.set_login_variables(name)
        # A link takes up to a second to come up, and Intel MPI passes over one that is down.
        if len(self.names) > 1:
            launch.wait_until(lambda: all(map(self._is_up, self.names)))
        cases = "".join(f"{name}) holder={self._holders[name].pid};; " for name in self.names)
        # Like the real one, it skips options, and passes on neither variables nor the folder.
        launch.write_program(
            self.folder / "ssh",
            f"""echo "$*" >> {self.folder}/calls
            while :; do case $1 in -[pio]) shift 2;; -*) shift;; *) break;; esac; done
            host=$1; shift
            case $host in {cases} *) echo "Could not resolve hostname $host" >&2; exit 255;; esac
            exec nsenter --target $holder --net --uts --mount env -i HOME=/ \\
              PATH={self.folder}:/usr/bin:/bin $(cat {self.folder}/$host) sh -c "$*" """,
        )

    def _is_up(self, host):
        return "state UP" in launch.succeed(self.on(host, "ip", "link", "show", "net0"))

    def _shell(self, host, text):
        launch.succeed(self.on(host, "sh", "-ec", text))


@contextlib.contextmanager
def network(folder, hosts):
    unshare = launch.unshare("--net", "--uts", "--mount")
    launch.need(shutil.which("ip"), "iproute2")
    with contextlib.ExitStack() as stack:
        holders = []
        for _ in range(hosts):
            # Each ends when its input does, also if the tests are killed.
            command = [*unshare, "sh", "-c", "echo made; cat"]
            holders.append(stack.enter_context(launch.start(command, stdin=subprocess.PIPE)))
            assert holders[-1].stdout.readline() == "made\n"
        made = Network(Path(folder), holders)
        made._connect()
        yield made
