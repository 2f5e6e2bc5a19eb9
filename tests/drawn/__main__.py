"""Checks drawn cases for as long as it is told, and says how to reproduce each mismatch."""

import argparse
import multiprocessing
import os
import sys
import time

from tests.drawn.job import work


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.drawn", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="when to stop starting cases")
    parser.add_argument("--cases", type=int, help="stop after so many, if there is time for them")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="the first case's")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--emulate", action="store_true", help="run the kernels on the emulator")
    options = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The jobs share one GPU.
    context, deadline = multiprocessing.get_context("spawn"), time.time() + options.seconds
    states = [[context.Value("q", 0) for _ in range(3)] for _ in range(options.jobs)]
    jobs = [
        context.Process(target=work, args=(options, job, deadline, *state))
        for job, state in enumerate(states)
    ]
    for job in jobs:
        job.start()
    for job, (current, _, failed) in zip(jobs, states):
        job.join()
        if job.exitcode:
            failed.value += 1
            print(f"A job died: python -m tests.drawn --seed {current.value} --cases 1")
    _, checked, failed = (sum(each.value for each in column) for column in zip(*states))
    print(f"{checked} cases from seed {options.seed}, {failed} mismatches")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
