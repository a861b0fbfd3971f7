"""Times two ranks of one thread under each layout, beside one rank of one thread."""

import argparse

from runs import run_turnout, step_seconds

LAYOUTS = ["mesh.data=2", "mesh.expert=2", "mesh.fsdp=2", "mesh.stage=2"]
RUN = "train --steps=4 --batch=8 --microbatch=1 --seq_len=512 --threads=1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help="settings, joined by commas")
    alone = run_turnout(RUN)
    mib = alone[-1]["peak_rss_bytes"] >> 20
    print(f"{'one rank':48} {step_seconds(alone, 1):6.2f} s {mib:12} MiB")
    for layout in parser.parse_args().layouts:
        flags = "".join(f" --{setting}" for setting in layout.split(","))
        lines = run_turnout(RUN + flags, ["mpirun", "-np", "2"])
        seconds, mib = step_seconds(lines, 1), lines[-1]["peak_rss_bytes"] >> 20
        speed_up = step_seconds(alone, 1) / seconds
        print(f"{layout:48} {seconds:6.2f} s {speed_up:5.2f}x {mib:5} MiB", flush=True)


if __name__ == "__main__":
    main()
