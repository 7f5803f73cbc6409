"""Runs torch's own suite for back ends, and prints each test's outcome and the counts."""

import argparse
import re
from collections import Counter

import torch

from support import torch_suite


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["shmem", "gloo"], default="shmem")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the tests' names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    suite, tests = torch_suite.load(options.backend, options.ranks)
    counts = Counter()
    for name in filter(re.compile(options.only).search, torch_suite.names(tests)):
        try:
            outcome, detail = torch_suite.run(suite, tests, name), ""
        except AssertionError as error:
            outcome, detail = "failed", " ".join(str(error).strip().splitlines()[-4:])
        counts[outcome] += 1
        print(outcome, name, detail, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    raise SystemExit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
