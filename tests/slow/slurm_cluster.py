"""A SLURM cluster of two nodes on this machine, with all its files in one folder."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time

NODES = ("first", "second")
_PATH = os.environ["PATH"] + ":/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")

# Each node claims 64 cores, so that the example's request fits as it stands. Nothing uses cgroups,
# which would need root and would outlive the test. A requeued job waits for `cred_expire`.
# KillOnBadExit is the harsher of the two choices that clusters make.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
TmpFS={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillOnBadExit=1
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=64
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=64
PartitionName=usual Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def missing_programs():
    return [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *words, check=True, **variables):
        """Runs one of SLURM's commands, which then knows of no other cluster or job."""
        done = subprocess.run(
            list(map(str, words)),
            env=self._environment() | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def job(self, number):
        """Its fields, such as JobState, ExitCode and Restarts."""
        words = self.run("scontrol", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"the daemons' logs are in {self.folder}"
            time.sleep(0.2)

    def cancel_all(self):
        self.run("scancel", "--me")
        self.wait_until(lambda: not self.run("squeue", "--noheader").stdout, 90)

    def _environment(self):
        foreign = ("SLURM_", "SBATCH_", "SRUN_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        return kept | {"SLURM_CONF": str(self.folder / "slurm.conf")}

    @contextlib.contextmanager
    def _daemon(self, name, *words):
        with (self.folder / "daemons.log").open("a") as log:
            process = subprocess.Popen(
                [shutil.which(name, path=_PATH), *words],
                env=self._environment(),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def started(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(folder=folder, user=getpass.getuser(), ports=_free_ports(3))
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        munge_files = {
            "socket": "socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={folder}/munge.{end}" for option, end in munge_files.items()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._daemon("munged", "--foreground", *options))
            self.wait_until((folder / "munge.socket").exists, 30)
            stack.enter_context(self._daemon("slurmctld", "-D"))
            for node in NODES:
                (folder / node).mkdir()
                stack.enter_context(self._daemon("slurmd", "-D", "-N", node))
            idle = ("sinfo", "--noheader", "--partition=usual", "--format=%t %D")
            self.wait_until(lambda: self.run(*idle, check=False).stdout == "idle 2\n", 60)
            stack.callback(self.cancel_all)
            yield self
