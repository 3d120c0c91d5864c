"""A real Slurm inside a Network, with two CPUs and two made-up GPUs on each node."""

import contextlib
import os
import re
import shutil
import subprocess
import time

from support import launch

# Only the backfill scheduler starts a heterogeneous job, and by default it runs every 30 s.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TmpFS={folder}/tmp-%n
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
GresTypes=gpu
NodeName={names} NodeAddr={addresses} CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, network):
        self._network = network
        self.folder = network.folder

    def run(self, *command, **variables):
        """As typed on the first node."""
        environment = self._environment(**variables)
        return launch.run(self._network.on("host0", *command), environment)

    def warn_and_see_to_end(self, job):
        """Send a job the warning of its time limit. It must requeue itself, and then complete."""

        def has(field):
            return field in self.run("scontrol", "show", "job", job).stdout

        self.run("scancel", "--batch", "--signal=USR1", job)
        launch.wait_until(lambda: has("Restarts=1") and has("JobState=PENDING"))
        # Not in two minutes, nor in the second in which Slurm has revoked the job's credential.
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        launch.wait_until(lambda: has("JobState=COMPLETED"), launch.TIMEOUT)

    def batch(self, *arguments):
        """Submit with sbatch, and wait. The result has the job's status and output."""
        log, end = self.folder / "job.log", "JobState=(COMPLETED|FAILED)"
        submitted = self.run("sbatch", "--parsable", f"--output={log}", *arguments)
        assert submitted.returncode == 0, submitted.stdout

        def record():
            return self.run("scontrol", "show", "job", submitted.stdout.strip()).stdout

        launch.wait_until(lambda: time.sleep(0.3) or re.search(end, record()), launch.TIMEOUT)
        status = int(re.search(r"ExitCode=(\d+)", record())[1])
        return subprocess.CompletedProcess(arguments, status, log.read_text())

    def _environment(self, **variables):
        return self._network.environment(SLURM_CONF=self.folder / "slurm.conf", **variables)

    @contextlib.contextmanager
    def _daemon(self, host, *command):
        quiet = {"stdout": subprocess.DEVNULL}
        with launch.start(self._network.on(host, *command), self._environment(), **quiet) as daemon:
            try:
                yield
            finally:
                daemon.kill()


@contextlib.contextmanager
def slurm(network):
    """With a single host, all of it is on loopback."""
    launch.need(shutil.which("slurmctld") and shutil.which("munged"), "slurm-wlm and munge")
    cluster, folder, names = Slurm(network), network.folder, network.names
    addresses = names if len(names) > 1 else ["127.0.0.1"]
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(
            folder=folder,
            controller=addresses[0],
            names=",".join(names),
            addresses=",".join(addresses),
        )
    )
    for gpu in "gpu0", "gpu1":
        (folder / gpu).symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    munge_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        munged = "munged", "--foreground", "--force", f"--socket={folder}/munge.socket"
        stack.enter_context(cluster._daemon("host0", *munged, *munge_files))
        launch.wait_until((folder / "munge.socket").exists)
        stack.enter_context(cluster._daemon("host0", "slurmctld", "-D"))
        for name in names:
            (folder / f"tmp-{name}").mkdir()
            stack.enter_context(cluster._daemon(name, "slurmd", "-D"))
        stack.callback(cluster.run, "scancel", "--user=root")
        states = "sinfo", "--Node", "--noheader", "--format=%t"
        launch.wait_until(lambda: cluster.run(*states).stdout.split() == ["idle"] * len(names))
        yield cluster
