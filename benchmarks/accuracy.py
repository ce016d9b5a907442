"""Test Dice of default training within a budget: python -m benchmarks.accuracy CASES.csv MINUTES --work DIRECTORY

It also checks the fast inference path against the eager fp32 network with einsum attention, on the same test cases.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.common import DUALCLAW
from benchmarks.timing import time_command
from data_prep.discovery.sources import find_cases
from data_prep.utils.storage import read_json


def check_fast_path(cases: Path, model: Path) -> None:
    from benchmarks.attention import use_einsum
    from pipeline import Segmenter
    from pipeline.metrics.overlap import compute_mean_dice
    from pipeline.model import Model

    fast, eager = Segmenter(model), Segmenter(model, device="cpu")
    network, label_count, scores = use_einsum(Model.load(model).load_network()), len(fast.plan.labels), []
    eager.predictor.network = lambda batch: network(batch.contiguous())
    for case in find_cases(cases, labelled=True).cases:
        if case.split == "test":
            scan = case.read()
            masks = fast(scan), eager(scan), case.read_label(scan)
            scores.append([compute_mean_dice(*pair, label_count) for pair in combinations(masks, 2)])
    (agreement, fast_dice, eager_dice), lowest = np.mean(scores, axis=0), np.min(scores, axis=0)[0]
    change = fast_dice - eager_dice
    print(f"fast against eager: mean Dice {agreement:.4f}, lowest {lowest:.4f}; test Dice changes by {change:+.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("minutes")
    parser.add_argument("--work", type=Path, required=True, help="a new directory for the models and their results")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--check-fast-path", action="store_true")
    args = parser.parse_args()
    for seed in range(args.seeds):
        model, output_directory = args.work / f"model_{seed}", args.work / f"results_{seed}"
        options = ["--model", model, "--max-minutes", args.minutes, f"--seed={seed}"]
        timing = time_command([*DUALCLAW, "train", args.cases, *options])
        time_command([*DUALCLAW, "evaluate", args.cases, "--model", model, "--out", output_directory])
        summary, training = read_json(output_directory / "summary.json"), read_json(model / "model.json")["training"]
        print(
            f"seed {seed}: {timing.seconds / 60:.2f} min, {timing.peak_mb:.0f} MB, {training['steps']} steps; "
            f"{summary['split']} Dice {summary['dice']:.4f}, false lesions {summary.get('false_lesions_per_scan')}",
            flush=True,
        )
    if args.check_fast_path:
        check_fast_path(args.cases, args.work / "model_0")


if __name__ == "__main__":
    main()
