"""DICOM to .nii.gz: whole-process time and peak memory of `data_prep convert`, dcm2niix, SimpleITK and MONAI.

The inputs are the slices of a real series, with their headers, repeated at new positions under new UIDs. They are kept
in --work between runs, and are in the page cache when a tool starts. Each baseline compresses at its fastest level, if
it is configurable. Every tool's first volume is compared with the input slices.

    python benchmarks/convert_ct.py --work DIRECTORY [--rows one batch] [--tools dualclaw dcm2niix] [--repeats 3]
"""

import argparse
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from timing import time_command


class Workload(NamedTuple):
    patients: int
    slices: int
    syntax: str = "ExplicitVRLittleEndian"
    size: int = 512


WORKLOADS = {
    "one": Workload(1, 300),
    "one-jpeg": Workload(1, 300, "JPEGLosslessSV1"),
    "one-jpeg2000": Workload(1, 300, "JPEG2000Lossless"),
    "batch": Workload(20, 300),
    "batch-jpeg": Workload(20, 300, "JPEGLosslessSV1"),
    "slices-1000": Workload(1, 1000),
    "slices-2500": Workload(1, 2500),
    "patients-10": Workload(10, 100, size=256),
    "patients-100": Workload(100, 100, size=256),
}

SIMPLEITK = """
import sys, pathlib, SimpleITK as sitk
for directory in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)), sitk.sitkInt16)
    sitk.WriteImage(image, f"{sys.argv[2]}/{directory.name}.nii.gz", useCompression=True, compressionLevel=1)
"""
MONAI = """
import sys, pathlib
from monai.transforms import LoadImage, SaveImage
load = LoadImage(reader="PydicomReader", ensure_channel_first=True)
save = SaveImage(output_dtype="int16", resample=False, print_log=False)
for directory in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    save(load(directory), filename=f"{sys.argv[2]}/{directory.name}")
"""
SERIES_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
TOOLS = ("dualclaw", "dcm2niix", "simpleitk", "monai")


def build_command(tool: str, source: Path, output_directory: Path) -> list[str | Path]:
    commands: dict[str, list[str | Path]] = {
        "dualclaw": [sys.executable, "-m", "data_prep", "convert", source, "--out", output_directory],
        # With pigz installed, "-z y" compresses on every core.
        "dcm2niix": ["dcm2niix", "-1", "-z", "y", "-b", "n", "-f", "%i", "-o", output_directory, source],
        "simpleitk": [sys.executable, "-c", SIMPLEITK, source, output_directory],
        "monai": [sys.executable, "-c", MONAI, source, output_directory],
    }
    return commands[tool]


def write_inputs(workload: Workload, series: Path, directory: Path) -> int:
    """Write the inputs of ``workload`` unless they exist, and return the sum of one volume's HU."""
    import imagecodecs
    import numpy as np
    from pydicom import dcmread, uid
    from pydicom.encaps import encapsulate

    encoders = {
        "JPEGLosslessSV1": lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16),
        "JPEG2000Lossless": lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
    }
    templates, sums = [], []
    for path in sorted(series.iterdir()):
        dataset = dcmread(path)
        step = dataset.Rows // workload.size
        plane = np.ascontiguousarray(dataset.pixel_array[::step, ::step])
        sums.append(int((plane * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)).sum()))
        dataset.Rows, dataset.Columns = plane.shape
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.file_meta.TransferSyntaxUID = getattr(uid, workload.syntax)
        del dataset.PixelData
        encode = encoders.get(workload.syntax)
        pixel_data = encapsulate([encode(plane)]) if encode else plane.tobytes()
        dataset.add_new("PixelData", "OB" if encode else "OW", pixel_data)
        templates.append(dataset)

    if not directory.exists():
        partial_directory = directory.with_suffix(".partial")
        for patient in (f"P{number:03}" for number in range(workload.patients)):
            if (partial_directory / patient / f"{workload.slices - 1:04}.dcm").exists():
                continue
            (partial_directory / patient).mkdir(parents=True, exist_ok=True)
            uids = {name: uid.generate_uid() for name in SERIES_UIDS}
            for index in range(workload.slices):
                dataset = templates[index % len(templates)]
                dataset.update({**uids, "PatientID": patient, "SOPInstanceUID": uid.generate_uid()})
                dataset.InstanceNumber, dataset.SliceLocation = index + 1, index
                dataset.ImagePositionPatient = [-250, -250, index]
                dataset.AcquisitionTime = dataset.ContentTime = f"{120000 + index / 100:.2f}"
                dataset.save_as(partial_directory / patient / f"{index:04}.dcm", enforce_file_format=True)
        partial_directory.rename(directory)
    for path in directory.rglob("*.dcm"):
        path.read_bytes()
    return sum(sums[index % len(sums)] for index in range(workload.slices))


def verify_output(workload: Workload, output_directory: Path, expected: int) -> float:
    """Check a tool's output, and return the megabytes of its first file."""
    import nibabel
    import numpy as np

    files = sorted(path for path in output_directory.rglob("*.nii.gz") if path.parent.name != "labels")
    image = nibabel.load(files[0], keep_file_open=True)
    total = sum(int(image.dataobj[..., z : z + 50].sum(dtype=np.float64)) for z in range(0, workload.slices, 50))
    expected_shape = workload.size, workload.size, workload.slices
    if (len(files), image.shape, total) != (workload.patients, expected_shape, expected):
        raise RuntimeError(f"{len(files)} volumes of {image.shape} that sum to {total}, not {expected}")
    return files[0].stat().st_size / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    series = Path(os.environ.get("DUALCLAW_TEST_DATA", "."), "dicom/abdomen_jpeg2000")
    parser.add_argument("--series", type=Path, default=series, help="a directory of 512x512 slices")
    parser.add_argument("--work", type=Path, required=True, help="the input cache; all rows take 9 GB")
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS, help="none only writes the inputs")
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    args = parser.parse_args()

    print("| Row | Tool | Seconds | Peak MB | MB per file | 2.5 volumes + 150 MB |\n|---|---|---|---|---|---|")
    # Arrays stay out of this process, whose memory would count towards each tool's peak.
    with ProcessPoolExecutor(1) as executor:
        for name in args.rows:
            workload, source = WORKLOADS[name], args.work / name
            expected = executor.submit(write_inputs, workload, args.series, source).result()
            budget = 2.5 * workload.slices * workload.size**2 * 2 / 2**20 + 150
            for tool in args.tools:
                try:
                    timings = []
                    for repeat in range(args.repeats):
                        with tempfile.TemporaryDirectory(dir=args.work) as directory:
                            timings.append(time_command(build_command(tool, source, Path(directory))))
                            if repeat == 0:
                                size = executor.submit(verify_output, workload, Path(directory), expected).result()
                except (RuntimeError, FileNotFoundError) as error:
                    if tool == "dualclaw":
                        raise
                    print(f"| {name} | {tool} | fails: {str(error).strip().splitlines()[-1].strip()} | | | |")
                    continue
                seconds = statistics.median(timing.seconds for timing in timings)
                peak = max(timing.peak_mb for timing in timings)
                print(f"| {name} | {tool} | {seconds:.2f} | {peak:.0f} | {size:.0f} | {budget:.0f} |", flush=True)


if __name__ == "__main__":
    main()
