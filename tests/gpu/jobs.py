"""Running several checks at once, in processes, so that one's crash or hang hides no other."""

import os
import subprocess
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed

JOBS = int(os.environ.get("JOBS", min(8, len(os.sched_getaffinity(0)))))


def run_process(command, seconds):
    """What it printed, and why it failed if it did."""
    command = [*map(str, command)]
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds, check=False
        )
        printed, status = done.stdout, done.returncode
        cause = f"signal {-status} ended it" if status < 0 else f"it exited with {status}"
    except subprocess.TimeoutExpired as late:
        printed, status, cause = late.stdout or b"", 1, f"it did not end in {seconds:g} s"
    return printed.decode(errors="replace"), cause if status else None


def run_jobs(check, names):
    """`check(name)` gives (whether it passed, what to print). Returns the exit status."""
    status = 0
    with ThreadPoolExecutor(JOBS) as pool:
        jobs = {pool.submit(check, name): name for name in names}
        for job in as_completed(jobs):
            try:
                passed, text = job.result()
            except Exception:
                passed, text = False, f"FAILED   {jobs[job]}\n{traceback.format_exc(-2)}"
            print(text.rstrip(), flush=True)
            status |= not passed
    return status


def parse_names(parser, known):
    """Parses the command line, whose words choose among `known`."""
    parser.add_argument("--list", action="store_true", help="print the checks' names")
    parser.add_argument("--seconds", type=float, default=120, help="for each process")
    parser.add_argument("names", nargs="*", default=list(known), metavar="NAME")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no check named {unknown[0]}; --list gives them")
    if options.list:
        print(*known, sep="\n")
        parser.exit()
    return options
