"""Every interface on small and large inputs, whole process: python -m benchmarks.interfaces"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import BUNDLE_RUN, DATA_PREP, DUALCLAW, ensure_sample_model, generate_samples
from benchmarks.timing import time_command
from pipeline import bundle

INPUTS = [("ct", (512, 512, 100)), ("ct", (512, 512, 1000)), ("vessels", (512, 512)), ("vessels", (2336, 3504))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ct", type=Path, metavar="MODEL", help="default: one trained on the sample")
    parser.add_argument("--vessels", type=Path, metavar="MODEL", help="default: one trained on the sample")
    parser.add_argument("--only", help="run the interfaces whose name contains this text")
    args = parser.parse_args()
    print(f"dualclaw --help: {time_command([*DUALCLAW, '--help']).seconds:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for index, (kind, shape) in enumerate(INPUTS):
            model = getattr(args, kind) or ensure_sample_model(kind, Path(directory))
            work = Path(directory, str(index))
            (source,) = generate_samples(kind, work / "raw", shape).iterdir()
            config = bundle.get_bundle_root("csa_dpunet" if kind == "ct" else "claw_unet") / "configs/inference.json"
            options = [f"--dataset_dir={source}", f"--model_dir={model}", f"--output_dir={work / 'b'}"]
            statement = "import networks.allocator, pipeline; networks.allocator.keep_freed_memory(); "
            statement += f"pipeline.Segmenter({str(model)!r})({str(source)!r})"
            commands = {
                "dualclaw segment": [*DUALCLAW, "segment", source, "--model", model, "--out", work / "a"],
                "bundle inference": [*BUNDLE_RUN, "inference", "--config_file", config, *options],
                "Python": [sys.executable, "-c", statement],
                "data_prep convert": [*DATA_PREP, "convert", work / "raw/cases.csv", "--out", work / "c"],
                "dualclaw measure": [*DUALCLAW, "measure", work / "raw/labels", "--out", work / "d"],
                "dualclaw score": [*DUALCLAW, "score", work / "raw/labels", work / "raw/labels", "--out", work / "e"],
            }
            for name, command in commands.items():
                if (args.only or "") in name:
                    seconds, peak = time_command(command)
                    print(f"{kind} {'x'.join(map(str, shape))}, {name}: {seconds:.1f} s, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
