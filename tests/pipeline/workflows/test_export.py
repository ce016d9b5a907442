import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from monai import bundle
from monai.data import load_net_with_metadata

import networks
from data_prep.errors import InputError
from pipeline import Segmenter
from pipeline.model import Model
from pipeline.transforms.postprocessing import to_mask
from pipeline.workflows.export import export_model


@pytest.fixture(params=["ct_model", "photo_model", "folds"])
def model(request, tmp_path):
    if request.param != "folds":
        return request.getfixturevalue(request.param)
    for fold in (0, 1):
        shutil.copytree(request.getfixturevalue("photo_model"), tmp_path / f"folds/fold_{fold}")
    weights = torch.load(tmp_path / "folds/fold_1/model.pt")  # Identical members would hide a dropped one.
    torch.save(weights | {"head.bias": weights["head.bias"] + 1}, tmp_path / "folds/fold_1/model.pt")
    return tmp_path / "folds"


def assert_same_logits(model, exported):
    loaded = Model.load(model)
    for batch, *size in ((1, 32, 64), (3, 128, 96)):
        image = torch.randn(batch, loaded.plan.in_channels, *size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            np.testing.assert_allclose(exported(image), loaded.load_network()(image), atol=2e-3, rtol=1e-3)


def test_onnx(model, tmp_path):
    export_model(model, "onnx", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_same_logits(model, lambda image: session.run(None, {"image": image.numpy()})[0])
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["dualclaw"])["threshold"] == Model.load(model).threshold
    )


def test_torchscript(model, tmp_path):
    export_model(model, "torchscript", tmp_path / "model.ts")
    network, metadata, extra = load_net_with_metadata(str(tmp_path / "model.ts"), more_extra_files=["inference.json"])
    assert_same_logits(model, network)
    assert "network_data_format" in metadata and "preprocessing" in json.loads(extra["inference.json"])


def test_a_bundle_predicts_the_same_mask_through_the_parser_alone(model, scans, photos, tmp_path):
    export_model(model, "bundle", tmp_path / "zoo/mine")
    network = bundle.load("mine", bundle_dir=tmp_path / "zoo", workflow_type="inference", device="cpu").eval()
    assert_same_logits(model, network)

    is_photo = Model.load(model).plan.modality == "photo"
    source = photos.parent / "images/eye_005.png" if is_photo else scans.parent / "images/phantom_005"
    parser = bundle.ConfigParser()
    parser.read_config(tmp_path / "zoo/mine/configs/inference.json")
    parser["device"] = "cpu"
    network = parser.get_parsed_content("network_def").eval()
    network.load_state_dict(torch.load(tmp_path / "zoo/mine/models/model.pt"))
    data = parser.get_parsed_content("preprocessing")({"image": str(source)})
    data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], network)[0]
    mask, expected = (
        parser.get_parsed_content("postprocessing")(data)["pred"],
        Segmenter(model, precision="fp32")(source),
    )
    assert expected.any() and np.count_nonzero(to_mask(mask) != expected) <= 2


@pytest.mark.parametrize("release", ["814bbe4"], indirect=True)
@pytest.mark.parametrize("to", ["bundle", "onnx", "torchscript"])
def test_an_export_holds_no_checksum_or_local_path(release, to):
    checksums = json.loads((release / "photo_model/model.json").read_text())["trained_on"]["checksums"]
    export_model(release / "photo_model", to, release / "exports/model")
    if to == "torchscript":
        shutil.unpack_archive(release / "exports/model", release / "exports/unpacked", "zip")
    content = b"".join(path.read_bytes() for path in (release / "exports").rglob("*") if path.is_file())
    private = [*checksums, str(release), *(str(Path(module.__file__).parent) for module in (torch, networks))]
    assert len(checksums) == 5 and [text for text in private if text.encode() in content] == []


def test_nothing_is_overwritten(ct_model):
    with pytest.raises(InputError, match="already exists"):
        export_model(ct_model, "onnx", ct_model / "model.pt")
