from dataclasses import replace
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from monai.transforms import Compose

from pipeline.training.cache import MappedDataset
from pipeline.training.patches import PatchDataset, PatchSampler, Proposals
from pipeline.transforms.preprocessing import LoadScand, ToNetworkGridd
from tests.pipeline.plans import make_plan

PREPROCESSING = Compose(
    [LoadScand("image", modality="ct"), ToNetworkGridd("image", axes="SPL", spacing=[1, 1, 1], label_count=2)]
)


def write_case(directory, shift=0):
    """An image that is 100 times its label, so that a patch shows whether the two moved together."""
    label = np.zeros((90, 70, 9), np.uint8)
    label[20 + shift : 30 + shift, 40:55, 3:6], label[60:64, 10:20, 4] = 1, 2
    item = {"image": directory / "image.nii", "label": directory / "label.nii", "modality": "ct"}
    nibabel.save(nibabel.Nifti1Image(label * np.int16(100), np.eye(4)), item["image"])
    nibabel.save(nibabel.Nifti1Image(label, np.eye(4)), item["label"])
    return item


def test_the_cache_is_used_until_the_data_or_the_transform_changes(tmp_path):
    calls = []

    def load_cached(item, description):
        return MappedDataset.build_cache(
            [item], lambda case: calls.append(1) or PREPROCESSING(case), tmp_path / "cache", description
        )[0]

    item = write_case(tmp_path)
    first = load_cached(item, "a")["label"].clone()
    assert torch.equal(load_cached(item, "a")["label"], first) and len(calls) == 1
    load_cached(item, "b")
    assert not torch.equal(load_cached(write_case(tmp_path, shift=5), "b")["label"], first) and len(calls) == 3


@pytest.mark.parametrize("warp_probability", [0, 1])
def test_patches_keep_image_and_label_together(tmp_path, warp_probability):
    cases = MappedDataset.build_cache([write_case(tmp_path)], PREPROCESSING, tmp_path, "")
    settings = make_plan(patch_size=[32, 48], width=8).replace_settings(labels=["a", "b"], foreground_share=0.5)
    warps = {"rotate_degrees": 180, "zoom": 1.3, "warp_probability": warp_probability, "mirror": [0, 1, 2]}
    patches = PatchDataset(cases, settings, seed=0, **warps, transform=Compose([]))
    samples = [patches[index] for index in range(80)]
    for patch in samples:
        assert patch["image"].shape == (5, 32, 48)
        assert torch.allclose(patch["image"][2], 100 * patch["label"][1] + 200 * patch["label"][2], atol=0.01)
        assert warp_probability or torch.allclose(patch["label"], patch["label"].round(), atol=1e-3)
    contains_label = np.array([[patch["label"][label].max() > 0.5 for label in (1, 2)] for patch in samples])
    assert contains_label.mean(0).min() > 0.15 and 0.4 < contains_label.any(1).mean() < 0.85
    assert torch.equal(patches[7]["image"], samples[7]["image"])


def test_patches_come_from_all_planes_and_mirror_only_the_allowed_axis(tmp_path):
    ramp = np.tensordot([1, 3, 9], np.indices((40, 40, 40)), 1).astype(np.int16)
    item = {"image": tmp_path / "image.nii", "label": tmp_path / "label.nii", "modality": "ct"}
    for key, array in (("image", ramp), ("label", np.pad(np.ones((2, 2, 2), np.uint8), [(5, 33), (30, 8), (19, 19)]))):
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), item[key])
    cases = MappedDataset.build_cache([item], PREPROCESSING, tmp_path, "")
    settings = make_plan(patch_size=[32, 32], width=8).replace_settings(all_planes=True, foreground_share=1)
    warps = {"rotate_degrees": 0, "zoom": 1, "warp_probability": 0, "mirror": [2]}
    patches, slopes = PatchDataset(cases, settings, seed=0, **warps, transform=Compose([])), set()
    for index in range(60):
        image, label = patches[index].values()
        assert label.sum().round() >= 1
        slopes.add(tuple(round(float(image[2:4, 16:18, 16:18].diff(dim=axis).mean())) for axis in range(3)))
    # The ramp rises by 9 upwards, by -3 backwards and by -1 leftwards, and only the last may be mirrored.
    assert slopes == {slope for left in (-1, 1) for slope in ((9, -3, left), (-3, 9, left), (left, 9, -3))}


def test_3d_patches_keep_image_label_and_proposals_together(tmp_path):
    cases = MappedDataset.build_cache([write_case(tmp_path)], PREPROCESSING, tmp_path, "")
    plan = make_plan(patch_size=[16, 32, 32], width=8).replace_settings(labels=["a", "b"])
    warps = {"rotate_degrees": 180, "zoom": 1.3, "warp_probability": 0.5, "mirror": [0, 1, 2]}
    patches = PatchDataset(cases, plan, seed=0, **warps, transform=Compose([]))
    probabilities = np.concatenate([cases[0]["label"] == label for label in (1, 2)]).astype(np.float16)
    probabilities[1, 7, 60, 5] = 0.25  # A false proposal, far from both labels.
    np.save(tmp_path / "proposals.npy", probabilities)
    patches.select_stage(plan.stage, cases, [Proposals(tmp_path / "proposals.npy", np.array([[7, 60, 5]]))])
    false_count = 0
    for index in range(40):
        image, label = patches[index].values()
        assert image.shape == label.shape == (3, 16, 32, 32)
        assert torch.allclose(image[0], 100 * label[1] + 200 * label[2], atol=0.01)
        assert torch.allclose(image[1], label[1]) and torch.allclose(image[2], label[2], atol=0.251)
        assert (label[0] == 1).all((1, 2)).sum() >= 13  # Slices beyond the scan repeat nothing.
        false_count += bool((image[2] - label[2]).sum() > 0.05)
    assert 12 <= false_count <= 28


def test_the_prior_is_translated_by_at_most_prior_shift(tmp_path):
    cases = MappedDataset.build_cache([write_case(tmp_path)], PREPROCESSING, tmp_path, "")
    plan = make_plan(patch_size=[16, 32, 32], width=8).replace_settings(spacing=[9, 1, 2], prior_shift=4)
    warps = {"rotate_degrees": 0, "zoom": 1, "warp_probability": 0, "mirror": []}
    patches = PatchDataset(cases, plan, seed=0, **warps, transform=Compose([]))
    np.save(tmp_path / "proposals.npy", np.indices(cases[0]["label"].shape[1:], np.float32))
    stages, priors = (plan.stage, replace(plan.stage, prior_shift=0)), []
    for stage in stages:
        patches.select_stage(stage, cases, [Proposals(tmp_path / "proposals.npy", np.array([[4, 35, 45]]))])
        priors.append(torch.stack([patches[index]["image"][1:, 8, 16, 16] for index in range(60)]))
    assert (priors[0] - priors[1]).abs().amax(0).round().tolist() == [0, 4, 2]


def test_processes_share_the_patches_without_overlap(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    patches, indices = SimpleNamespace(stage=SimpleNamespace(batch_size=4)), []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        indices += next(iter(PatchSampler(SimpleNamespace(step=3), patches)))
    assert sorted(indices) == list(range(24, 32))
