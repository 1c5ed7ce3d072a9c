"""Each chapter's time and peak memory, alone in a fresh kernel. Run nothing else meanwhile.

python -m tests.benchmarks.chapters [NUMBER ...] [--keep FOLDER]
"""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

BOOK = Path(__file__).parents[2] / "book"
PEAK = f"""
import sys
sys.path.append({str(BOOK.parent)!r})
from tests.benchmarks.speed import peak_gigabytes
print(peak_gigabytes())
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--keep", type=Path, help="where to put the executed notebooks")
    options = parser.parse_args()
    for path in sorted(BOOK.glob("*/[0-9]*.ipynb"), key=lambda path: path.name):
        if options.numbers and int(path.name[:2]) not in options.numbers:
            continue
        notebook = nbformat.read(path, as_version=4)
        notebook.cells.append(nbformat.v4.new_code_cell(PEAK))
        start = time.perf_counter()
        NotebookClient(notebook, timeout=600).execute(cwd=str(path.parent))
        seconds, peak = time.perf_counter() - start, float(notebook.cells.pop().outputs[0].text)
        print(f"{path.stem:32} {seconds:4.0f} s {peak:5.2f} GB", flush=True)
        if options.keep:
            nbformat.write(notebook, options.keep / path.name)
