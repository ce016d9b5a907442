import pytest
import torch

from data_prep.errors import InputError
from pipeline.runtime.devices import init_distributed, resolve_device


@pytest.mark.parametrize(
    ("device", "local_rank", "expected"), [("cuda", None, 0), ("cuda", "1", 1), ("cuda:1", "0", 1)]
)
def test_training_selects_a_gpu_by_index(device, local_rank, expected, monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    init_distributed(device)
    assert selected == [torch.device("cuda", expected)]


@pytest.mark.parametrize("device", ["cuda:2", "cuda:x", "gpu"])
def test_an_unknown_device_is_rejected_with_the_available_ones(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match="Available devices: cpu, cuda:0, cuda:1"):
        resolve_device(device)
