import re
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image, ImageDraw

from data_prep.errors import InputError
from pipeline.outputs import OutputDirectory


def write_results(out, make_case, scan, mask, **options):
    with OutputDirectory(out, label_names={1: "label"}, **options) as directory:
        directory.add_case(make_case("a"), scan, mask)
        return directory.close().read_text(encoding="utf-8")


def get_outline_lengths(report):
    """The length in pixel edges of each outline that has the legend's colour for the measured region."""
    colour = re.search(r'background: (#\w+)"></i>Measured region', report)[1]
    paths = re.findall(rf'stroke="{colour}" d="([^"]*)"', report)
    return {sum(map(int, re.findall(r"[hv](\d+)", path))) for path in paths}


def test_density_refers_to_the_field_of_view_which_the_report_outlines(tmp_path, make_case, photo, read_table):
    scan, mask = photo
    rows, columns = np.indices(mask.shape)
    disc = np.hypot(rows - 39.5, columns - 59.5) < 38
    report = write_results(tmp_path, make_case, replace(scan, array=scan.array * disc[..., None]), mask * disc)
    assert float(read_table(tmp_path / "results.csv")[0]["area_density"]) == pytest.approx(mask[disc].mean(), rel=0.02)
    assert get_outline_lengths(report) == {4 * 76}  # A convex shape has as many pixel edges as its bounding box.


def test_region_drawn_as_an_outline_is_measured_inside(tmp_path, make_case, photo, read_table):
    outline = Image.new("L", (120, 80))
    ImageDraw.Draw(outline).rectangle((10, 10, 69, 49), outline=255)
    outline.save(tmp_path / "site.png")
    write_results(tmp_path / "out", make_case, *photo, region=tmp_path / "site.png")
    assert float(read_table(tmp_path / "out/results.csv")[0]["measured_area_px2"]) == 60 * 40


def test_region_of_a_volume_is_outlined_on_its_slices(tmp_path, make_case, ct, read_table):
    region = np.zeros_like(ct[1])
    region[2:30, 3:20] = 1
    nibabel.save(nibabel.Nifti1Image(region, ct[0].affine), tmp_path / "site.nii.gz")
    report = write_results(tmp_path / "out", make_case, *ct, region=tmp_path / "site.nii.gz")
    assert read_table(tmp_path / "out/results.csv")[0]["volume_ml"] == "7.2"
    assert 2 * (28 + 17) in get_outline_lengths(report)


def test_implausible_pixel_size_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match=r"--pixel-size 0\.006"):
        OutputDirectory(tmp_path / "out", label_names={}, pixel_size=6)
    assert not (tmp_path / "out").exists()
