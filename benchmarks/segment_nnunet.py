"""Files to masks, whole process, against nnUNetv2_predict: python -m benchmarks.segment_nnunet IMAGES ...

The baseline is nnU-Net's 2D configuration with one fold, no mirroring, and one process each for reading and writing.
Install it in a separate environment, train it on the same data, and set ``nnUNet_results``.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.common import DUALCLAW
from benchmarks.timing import time_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="nnU-Net's imagesTs, which both programs read")
    parser.add_argument("--model", type=Path, required=True, help="the dualclaw model")
    parser.add_argument("--predict", type=Path, required=True, help="the nnUNetv2_predict program")
    parser.add_argument("--dataset", default="1", help="nnU-Net's data set number")
    parser.add_argument("--trainer", default="nnUNetTrainer")
    args = parser.parse_args()
    options = f"-d {args.dataset} -c 2d -f all -tr {args.trainer} -device cpu --disable_tta -npp 1 -nps 1".split()
    with tempfile.TemporaryDirectory() as directory:
        seconds, _ = time_command(
            [*DUALCLAW, "segment", args.images, "--model", args.model, "--out", Path(directory, "a")]
        )
        nnunet_seconds, _ = time_command([args.predict, "-i", args.images, "-o", Path(directory, "b"), *options])
    print(f"{len(list(args.images.iterdir()))} cases on {os.process_cpu_count()} cores")
    print(f"dualclaw {seconds:.1f} s, nnU-Net {nnunet_seconds:.1f} s, speed-up: {nnunet_seconds / seconds:.2f}")


if __name__ == "__main__":
    main()
