"""examples/slurm/train.sbatch under a real SLURM, with a rank on each of two nodes."""

import tempfile
from pathlib import Path

import pytest
from chats import chat_of, make_chat_model, write_jsonl
from mpich import use_mpich
from slurm_cluster import Cluster, missing_programs
from support import MPI_ENVIRONMENT, ROOT, command, our_lines, results, steps_logged, train

OVER_TCP = MPI_ENVIRONMENT | {"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
ENDLESS = {"steps": 10**9}


@pytest.fixture(scope="module")
def started_cluster():
    if missing := missing_programs():
        pytest.skip(f"it needs {', '.join(missing)}: Debian's slurmctld, slurmd and libpmix-dev")
    # A socket's path must be short, and munged wants every folder above its own to be open.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        with Cluster(Path(folder)).started() as cluster:
            if "pmix_v" not in cluster.run("srun", "--mpi=list").stdout:
                pytest.skip("it needs SLURM's PMIx plugin, which loads Debian's libpmix-dev")
            yield cluster


@pytest.fixture
def cluster(started_cluster):
    yield started_cluster
    started_cluster.cancel_all()


@pytest.fixture
def settings(settings):
    return settings | {"microbatch": 1, "mesh.expert": 2, "threads": 1}


class Job:
    def __init__(self, cluster, settings, *options, words=(), **variables):
        self._cluster, self._out = cluster, settings["out"]
        self._log = self._out.with_suffix(".log")
        self.number = cluster.run(
            *("sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=1", *options),
            *(f"--output={self._log}", f"--chdir={self._out.parent}"),
            *(ROOT / "examples/slurm/train.sbatch", *command("train", settings, *words)[2:]),
            **OVER_TCP | variables,
        ).stdout.strip()

    def __getitem__(self, field):
        return self._cluster.job(self.number)[field]

    def log(self):
        return self._log.read_text()

    def has_ended(self):
        """A live job also passes through states such as SIGNALING and REQUEUED."""
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def wait_until(self, condition):
        self._cluster.wait_until(lambda: condition() or self.has_ended())
        assert condition(), self.log()

    def wait_for_a_step(self):
        taken = steps_logged(self._out)
        self.wait_until(lambda: steps_logged(self._out) > taken)

    def outcome(self):
        self.wait_until(self.has_ended)
        return self["JobState"], int(self["Restarts"])

    def change(self, field):
        self._cluster.run("scontrol", "update", f"JobId={self.number}", field)

    def has_saved_its_last_step(self):
        return (self._out / f"checkpoints/step-{steps_logged(self._out):08}").exists()


def test_a_run_goes_through_a_time_limit_and_a_preemption_and_changes_no_bit(
    cluster, settings, tmp_path
):
    """SLURM looks at its limits twice a minute, so a run of a fixed length could end first. This
    one is given its last step only at the end, which a constant learning rate allows."""
    chats = [{"messages": chat_of(f"Say {number}", str(number))} for number in range(500)]
    settings |= {
        "model": make_chat_model(tmp_path / "model"),
        "data": write_jsonl(tmp_path / "chats.jsonl", chats),
        "optimizer.schedule": "constant",
        "optimizer.warmup": 0,
        "optimizer.lr": 1e-4,
    }
    del settings["steps"]
    run_file = tmp_path / "run.toml"
    run_file.write_text(f"steps = {ENDLESS['steps']}")
    job = Job(cluster, settings, words=[run_file])
    job.wait_for_a_step()
    job.change("TimeLimit=10")
    job.wait_until(lambda: job["Restarts"] == "1")
    assert job.has_saved_its_last_step()

    job.change("TimeLimit=240")
    job.wait_for_a_step()
    cluster.run(
        *("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"),
        "--wrap=true",
    )
    job.wait_until(lambda: (job["Restarts"], job["JobState"]) == ("2", "PENDING"))
    assert job.has_saved_its_last_step()

    steps = steps_logged(settings["out"]) + 5
    run_file.write_text(f"steps = {steps}")
    assert job.outcome() == ("COMPLETED", 2)
    assert job.log().count("saved and stopped") == 2
    train(settings | {"steps": steps, "out": tmp_path / "unbroken"}, ranks=2)
    assert results(settings["out"]) == results(tmp_path / "unbroken")


def test_a_job_whose_warning_comes_before_its_first_step_is_not_requeued(
    cluster, settings, tmp_path
):
    """The limit is shorter than the warning, and a Python that never answers holds up the start."""
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec sleep 600\n")
    python.chmod(0o755)
    settings |= {
        "model": make_chat_model(tmp_path / "model"),
        "data": write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat_of("Say 1", "1")}]),
    }
    job = Job(cluster, settings, "--time=5", TURNOUT_PYTHON=str(python))
    assert (job.outcome(), job["ExitCode"]) == (("FAILED", 0), "75:0")
    assert "not requeued" in job.log()


def test_at_the_hard_limit_a_run_still_saves(cluster, settings):
    job = Job(cluster, settings | ENDLESS, "--signal=CONT@1")
    job.wait_for_a_step()
    job.change("EndTime=now+2")
    assert job.outcome() == ("TIMEOUT", 0)
    assert job.has_saved_its_last_step()


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, settings):
    job = Job(cluster, settings | ENDLESS)
    job.wait_for_a_step()
    cluster.run("scancel", job.number)
    assert job.outcome() == ("CANCELLED", 0)
    assert job.has_saved_its_last_step()


def test_a_job_is_requeued_under_mpich(cluster, settings, tmp_path):
    job = Job(cluster, settings | ENDLESS, SLURM_MPI_TYPE="pmi2", **use_mpich(tmp_path / "mpich"))
    job.wait_for_a_step()
    cluster.run("scancel", "--signal=USR1", job.number)
    job.wait_until(lambda: job["Restarts"] == "1")
    assert job.has_saved_its_last_step()
    job.wait_for_a_step()


def test_bad_input_fails_the_job_and_is_told_once(cluster, settings):
    job = Job(cluster, settings | {"stpes": 1})
    assert (job.outcome(), job["ExitCode"]) == (("FAILED", 0), "2:0")
    [line] = our_lines(job.log())
    assert "did you mean 'steps'" in line


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_the_wrong_plugin_starts_no_copies_that_work_alone(cluster, settings, plugin):
    job = Job(cluster, settings, SLURM_MPI_TYPE=plugin)
    assert (job.outcome(), job["ExitCode"]) == (("FAILED", 0), "2:0")
    assert "srun --mpi=pmix" in our_lines(job.log())[0]
    assert not settings["out"].exists()


def test_a_task_that_nothing_binds_keeps_to_its_cores(cluster):
    assert "threads    1\n" in cluster.run("srun", "--cpus-per-task=1", "turnout", "info").stdout
