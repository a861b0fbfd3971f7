"""`turnout check` for several models. After a crash or a hang it goes on with the next case."""

import argparse
import json
import shlex
import sys

from jobs import parse_names, run_jobs, run_process

USES = {
    "granite-1b": "--shape granite-1b --lora_rank 16",
    "qwen3-30b": "--shape qwen3-30b",
    "deepseek-v3": "--shape deepseek-v3 --lora_rank 4",
    **{
        name: f"--shape {name}"
        for name in ("qwen3.5-35b", "gpt-oss-20b", "gemma-4-26b", "granite-4-tiny")
    },
    "f32": "--shape granite-1b --lora_rank 16 --precision f32",
    "toy": "--shape toy --lora_rank 8",
    "toy-hybrid": "--shape toy-hybrid",
}


def check_use(name, options):
    command = ["turnout", "check", *USES[name].split(), "--device", options.device]
    listed, cause = run_process([*command, "--list"], options.seconds)
    assert cause is None, listed
    left, passed, said = listed.splitlines(), 0, []
    failed = False
    while left:
        launch = [*shlex.split(options.under), *command, "--json", *left]
        printed, cause = run_process(launch, options.seconds)
        lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        said += [line for line in printed.splitlines() if not line.startswith("{")]
        failed |= cause is not None
        if not lines:
            said.append(f"FAILED   {name}: no case began; {cause}")
            return False, "\n".join(said)
        ended = lines[1:]
        left = left[len(ended) :]
        if left and not (ended and "failure" in ended[-1] and "stopped the GPU" in printed):
            ended.append({"case": left.pop(0), "failure": cause})
        passed += sum("failure" not in line for line in ended)
        said += [f"FAILED   {name}, {x['case']}: {x['failure']}" for x in ended if "failure" in x]
    total = len(listed.splitlines())
    said.append(f"{'FAILED' if failed else 'passed':9}{name}: {passed} of {total} cases agree")
    return not failed, "\n".join(said)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--under", default="", help="a tool to run it under, with its options")
    options = parse_names(parser, USES)
    return run_jobs(lambda name: check_use(name, options), options.names)


if __name__ == "__main__":
    sys.exit(main())
