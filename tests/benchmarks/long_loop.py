"""Memory and memory mappings over a long loop of fits, each to data of a new length. Linux only.

python -m tests.benchmarks.long_loop [number of fits]
"""

import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import postbayes as pb
from tests.contract.cases import CASES, make_data

BLOCK = 100


def usage():
    """Resident memory in GB, and the number of mappings."""
    kilobytes = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) * 1024 / 1e9, len(Path("/proc/self/maps").read_text().splitlines())


def main(num_fits):
    warnings.simplefilter("ignore", pb.PostBayesWarning)
    start, block = time.perf_counter(), []
    print("| Fits | Most memory (GB) | Most mappings | Fewest mappings | Minutes |")
    for number in range(1, num_fits + 1):
        case, (X, y) = CASES[number % len(CASES)], make_data(40 + number)
        case.answer(case.fit(X, y, 1.0), X)
        block.append(usage())
        if number % BLOCK == 0:
            memory, mappings = np.transpose(block)
            minutes = (time.perf_counter() - start) / 60
            cells = f"{memory.max():.2f} | {mappings.max():,.0f} | {mappings.min():,.0f}"
            print(f"| {number - BLOCK + 1} to {number} | {cells} | {minutes:.0f} |", flush=True)
            block = []


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
