"""Placement under a real Linux, on a host that qemu emulates: 2 nodes, of 2 cores, of 2 CPUs."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import MPI_ENVIRONMENT, ROOT, write_config

KERNEL = os.environ.get("GUEST_KERNEL")
MACHINE = [
    *["-cpu", "Haswell", "-smp", "8,sockets=2,cores=2,threads=2", "-m", "1536M"],
    *["-object", "memory-backend-ram,id=m0,size=768M", "-numa", "node,cpus=0-3,memdev=m0"],
    *["-object", "memory-backend-ram,id=m1,size=768M", "-numa", "node,cpus=4-7,memdev=m1"],
    *["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"],
    *["-append", "console=ttyS0 loglevel=1 panic=-1 nowatchdog transparent_hugepage=madvise"],
]

pytestmark = pytest.mark.skipif(
    not (KERNEL and shutil.which("qemu-system-x86_64") and shutil.which("busybox")),
    reason="needs qemu-system-x86, busybox-static, and a vmlinuz named in GUEST_KERNEL",
)


def write_guest(root):
    """Every program keeps its path, by which it finds its libraries."""
    programs = [Path(shutil.which(name)) for name in ("turnout", "turnout_tests", "mpirun")]
    turnout, _, mpirun = programs
    programs += [turnout.with_name("libturnout_mpi.so"), mpirun.with_name("prterun")]
    for program in programs:
        linked = subprocess.check_output(["ldd", program], text=True)
        for path in program, *re.findall(r"(/\S+) \(0x", linked):
            target = root / Path(path).relative_to("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    for folder in ("bin", "etc", "proc", "sys", "dev"):
        (root / folder).mkdir(exist_ok=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    shutil.copy(Path(__file__).with_name("numa_guest.sh"), root / "init")
    shutil.copy(ROOT / "LICENSE", root / "text")
    write_config(root / "config.json")
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
    variables = MPI_ENVIRONMENT | {"PATH": f"/bin:{turnout.parent}:{mpirun.parent}", "HOME": "/tmp"}
    variables["OMP_WAIT_POLICY"] = "passive"
    (root / "environment").write_text("".join(f"export {k}='{v}'\n" for k, v in variables.items()))


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """The output of each of numa_guest.sh's sections."""
    root = tmp_path_factory.mktemp("guest")
    write_guest(root)
    archive = root.with_suffix(".cpio")
    subprocess.run(f"find . | busybox cpio -o -H newc >{archive}", shell=True, cwd=root, check=True)
    qemu = ["qemu-system-x86_64", *MACHINE, "-kernel", KERNEL, "-initrd", archive]
    console = subprocess.check_output(qemu, stdin=subprocess.DEVNULL, text=True, timeout=900)
    print(console)
    _, *parts = re.split(r"^== (\w+)\n", console, flags=re.MULTILINE)
    assert "end" in parts
    return dict(zip(parts[::2], parts[1::2], strict=True))


def ranks_in(section):
    """Each rank's masks, its first thread's first, and then its memory policies."""
    return sorted(line.split()[1:] for line in section.splitlines() if line.startswith("rank "))


def test_pages_and_workers_go_where_they_are_sent(said):
    assert re.search(r"PASSED +\] 11 tests", said["tests"])
    assert "FAILED" not in said["tests"]


@pytest.mark.parametrize(
    ("section", "cores", "threads", "placement"),
    [
        ("info", "4 with 8 CPUs, on NUMA nodes 0, 1", 4, "one node; memory is interleaved"),
        ("taskset", "2 with 4 CPUs, on NUMA node 1", 2, "these cores; memory is local"),
        ("places", "4 with 8 CPUs, on NUMA nodes 0, 1", 4, "OMP_PLACES; memory is interleaved"),
        ("siblings", "4 with 8 CPUs, on NUMA nodes 0, 1", 8, "OMP_PLACES; memory is interleaved"),
    ],
)
def test_info_says_what_is_in_force(said, section, cores, threads, placement):
    assert f"cores      {cores}\nthreads    {threads}\n" in said[section]
    assert placement in said[section]


def test_one_process_spreads_its_workers_and_memory_and_leaves_other_threads_free(said):
    [rank] = ranks_in(said["alone"])
    assert rank[0] == "0-7"
    assert sorted(word for word in rank if word != "0-7") == [
        *["0-3", "4-7", "4-7"],
        *["default", "interleave:0-1"],
    ]


def test_placement_changes_no_bit(said):
    def steps(section):
        lines = [json.loads(line) for line in said[section].splitlines() if line.startswith("{")]
        return [(line["loss"], line["grad_norm"]) for line in lines]

    assert len(steps("alone")) == 2
    assert steps("alone") == steps("one_thread")


def test_unbound_ranks_get_a_node_each(said):
    """MPI's threads and the progress thread start before the ranks can meet."""
    got = [set(rank) - {"0-7"} for rank in ranks_in(said["ranks"])]
    assert got == [{"0-3", "default"}, {"4-7", "default"}]


def test_the_launchers_binding_wins(said):
    got = [set(rank) for rank in ranks_in(said["bound_ranks"])]
    assert got == [{"0-1", "default"}, {"2-3", "default"}]
