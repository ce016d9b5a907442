import numpy as np
import pytest
from PIL import Image

from data_prep.annotations.mask_files import write_mask
from data_prep.dicom.rtstruct import write_rtstruct
from data_prep.dicom.seg import write_seg
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.samples import write_sample
from data_prep.utils.storage import lock_directory, read_json
from pipeline.workflows.score import score_masks

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def write_stripes(path, *colours):
    """An image whose palette lists ``colours`` in order, with a stripe of four columns for each at a fixed position."""
    indices = np.zeros((16, 32), np.uint8)
    for index, colour in enumerate(colours, 1):
        start = 4 + 8 * (RED, GREEN, BLUE).index(colour)
        indices[4:12, start : start + 4] = index
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, *np.ravel(colours).tolist()])
    path.parent.mkdir(exist_ok=True)
    (image if path.suffix == ".gif" else image.convert("RGB")).save(path)


def get_dice_by_label(summary):
    return {label: scores["mean_per_case"]["dice"] for label, scores in summary["labels"].items()}


@pytest.fixture
def run_score(tmp_path):
    return lambda prediction, reference, **options: score_masks(
        tmp_path / prediction, tmp_path / reference, tmp_path / "out", **options
    )


def test_red_predicted_as_blue_scores_zero(tmp_path, run_score):
    write_stripes(tmp_path / "true/a.png", RED)
    write_stripes(tmp_path / "true/b.png", BLUE)
    (tmp_path / "predicted").mkdir()
    for name in ("a.png", "b.png"):  # Red and blue are swapped.
        Image.fromarray(np.asarray(Image.open(tmp_path / "true" / name))[..., ::-1]).save(tmp_path / "predicted" / name)
    assert run_score("predicted", "true")["dice"] == 0
    assert run_score("predicted/a.png", "true/a.png")["dice"] == 0


def test_the_order_of_a_palette_does_not_matter(tmp_path, run_score):
    write_stripes(tmp_path / "true/a.png", RED, BLUE)
    write_stripes(tmp_path / "true/b.png", GREEN, BLUE)
    write_stripes(tmp_path / "predicted/a.gif", BLUE, RED)
    write_stripes(tmp_path / "predicted/b.gif", BLUE)
    assert sorted(get_dice_by_label(run_score("predicted", "true")).values()) == [0.5, 1, 1]


def test_seg_and_rtstruct_are_scored_by_name_on_either_side(tmp_path, run_score):
    (case,) = find_cases(write_sample("ct", tmp_path / "raw", cases=1, shape=(32, 32, 6)), labelled=False).cases
    reference, prediction = np.zeros((2, 32, 32, 6), np.uint8)
    reference[4:12, 4:12, 1:3], reference[20:28, 20:28, 2:4] = 1, 2
    prediction[4:12, 4:12, 1:5], prediction[20:28, 20:28, 2:4] = 2, 1  # Twice the liver, with swapped label values.
    write_seg(tmp_path / "true.dcm", case.series, reference, {1: "Liver", 2: "Tumour"})
    write_seg(tmp_path / "seg.dcm", case.series, prediction, {1: "tumour", 2: "liver"})
    write_rtstruct(tmp_path / "rtstruct.dcm", case.series, prediction, {1: "tumour", 2: "liver"})
    write_mask(tmp_path / "liver", prediction == 2, case.read())
    assert get_dice_by_label(run_score("seg.dcm", "true.dcm")) == pytest.approx({"Liver": 2 / 3, "Tumour": 1})
    assert get_dice_by_label(run_score("rtstruct.dcm", "true.dcm")) == pytest.approx({"Liver": 2 / 3, "Tumour": 1})
    assert run_score("liver.nii.gz", "true.dcm", structures=("liver",))["dice"] == pytest.approx(2 / 3)
    assert run_score("rtstruct.dcm", "liver.nii.gz", structures=("liver",))["dice"] == 1


def test_distances_are_in_pixels_without_spacing(tmp_path, run_score):
    header = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 8 8 8\nencoding: raw\n\n"
    for name, index in (("a", 1), ("b", 4)):
        mask = np.zeros((8, 8, 8), np.uint8)
        mask[index, 2, 2] = 1
        (tmp_path / f"{name}.nrrd").write_bytes(header + mask.tobytes())
    summary = run_score("a.nrrd", "b.nrrd")
    assert (summary["distance_unit"], summary["mean_per_case"]["hausdorff"]) == ("px", 3)


def test_pseudonymised_scores_contain_no_name_or_path(tmp_path, run_score, capsys):
    for name in ("Smith/Miller", "Smith/Meyer", "Jones/Miller"):
        write_stripes(tmp_path / f"{name}.png", RED)
    (tmp_path / "Jones/Meyer.png").write_bytes(b"corrupt")
    (missed,) = run_score("Jones", "Smith", pseudonymise=True)["missed"]
    assert read_json(tmp_path / "out.key.json")["cases"][missed]["name"] == "Meyer"
    text = capsys.readouterr().out + "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert not [word for word in ("Smith", "Jones", "Miller", "Meyer", tmp_path.name) if word in text]


def test_a_locked_output_directory_is_rejected(tmp_path, run_score):
    write_stripes(tmp_path / "a.png", RED)
    with lock_directory(tmp_path / "out"), pytest.raises(InputError, match="Another process"):
        run_score("a.png", "a.png")
