"""The default detector on the Turing Change Point Dataset (van den Burg and Williams, 2020).

    python -m tests.benchmarks.tcpd FOLDER

FOLDER holds `annotations.json` and a folder for each series, from alan-turing-institute/TCPD on
GitHub. The real univariate series without gaps are scored against its annotators' labels.
"""

import argparse
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import postbayes as pb

MARGIN = 5


def matches(truth, found):
    """How many true changes have a found one of their own within the margin."""
    left = set(found)
    for change in sorted(truth):
        if near := [each for each in left if abs(each - change) <= MARGIN]:
            left.remove(min(near, key=lambda each: (abs(each - change), each)))
    return len(found) - len(left)


def f1(annotations, found):
    found, truths = {0, *found}, [{0, *changes} for changes in annotations]
    precision = matches(set().union(*truths), found) / len(found)
    recall = np.mean([matches(truth, found) / len(truth) for truth in truths])
    return 2 * precision * recall / (precision + recall)


def covering(annotations, found, length):
    def segments(changes):
        return [set(range(*ends)) for ends in pairwise(sorted({0, *changes, length}))]

    def of(truth):
        best = (
            len(a) * max(len(a & b) / len(a | b) for b in segments(found)) for a in segments(truth)
        )
        return sum(best) / length

    return np.mean([of(truth) for truth in annotations])


def scores(folder):
    rows, annotations = {}, json.loads((folder / "annotations.json").read_text())
    for path in sorted(folder.glob("*/*.json")):
        y = np.array([series["raw"] for series in json.loads(path.read_text())["series"]], float).T
        if y.shape[1] == 1 and np.isfinite(y).all() and "quality_control" not in path.stem:
            found, labels = (
                pb.ChangepointDetector().fit(y).changepoints,
                annotations[path.stem].values(),
            )
            rows[path.stem] = {"F1": f1(labels, found), "covering": covering(labels, found, len(y))}
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    table = scores(parser.parse_args().folder)
    print(pd.concat([table, table.agg(["mean", "sem", "count"])]).round(3))
