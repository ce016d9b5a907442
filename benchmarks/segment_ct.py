"""A DICOM series to its mask, whole process, against a stock MONAI bundle: python -m benchmarks.segment_ct

Both get the same weights, spacing, window size and threads. ``benchmarks/zoo_bundle.py`` is the baseline.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import BUNDLE_RUN, DUALCLAW, compute_file_dice, ensure_sample_model, generate_samples
from benchmarks.timing import time_command


def write_baseline_config(model: Path, series: Path, work: Path) -> str:
    """Write the baseline's config, with the window size that dualclaw uses for ``series``."""
    from benchmarks.zoo_bundle import build_config
    from pipeline import Segmenter

    segmenter = Segmenter(model)
    shape = segmenter.predictor.preprocessing({"image": series})["image"].shape[1:]
    window = [axis[0].input_slice.stop for axis, _ in segmenter.predictor.inferer.compute_axis_windows(*shape[1:])]
    (work / "baseline.json").write_text(json.dumps(build_config(model, series, work / "baseline", window)))
    plan = segmenter.plan
    return f"{plan.stage.architecture} of width {plan.stage.width}, network grid {tuple(shape)}, windows of {window}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a CT model (default: one trained for 3 minutes on the sample)")
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--precision", default="auto", help="for dualclaw; fp32 is the path of processors without bf16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        model = (args.model or ensure_sample_model("ct", work)).resolve()
        (series,) = generate_samples("ct", work / "scan", (512, 512, args.slices)).iterdir()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:  # Keeps torch's memory out.
            print(executor.submit(write_baseline_config, model, series, work).result())
        options = ["--model", model, "--out", work / "dualclaw", f"--precision={args.precision}"]
        dualclaw_timing = time_command([*DUALCLAW, "segment", series, *options])
        baseline_timing = time_command(
            [*BUNDLE_RUN, "--config_file", work / "baseline.json"], cwd=Path(__file__).parents[1]
        )
        for name, timing, masks in (
            ("dualclaw, with measurements and report", dualclaw_timing, "dualclaw/masks"),
            ("stock bundle, mask only", baseline_timing, "baseline"),
        ):
            score = compute_file_dice(*(work / masks).iterdir(), *(work / "scan/labels").iterdir())
            print(f"{name}: {timing.seconds:.1f} s, {timing.peak_mb:.0f} MB, Dice {score:.3f} against the reference")
        speedup = baseline_timing.seconds / dualclaw_timing.seconds
        print(f"512x512x{args.slices}, speed-up over the stock bundle: {speedup:.2f}")


if __name__ == "__main__":
    main()
