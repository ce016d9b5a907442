import io

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet"])
def test_a_saved_trace_takes_other_sizes(name, build_network):
    network, file = build_network(name), io.BytesIO()
    torch.jit.save(torch.jit.trace(network, torch.randn(1, 3, 32, 32), check_trace=False), file)
    image = torch.randn(2, 3, 64, 32)
    with torch.no_grad():
        logits = torch.jit.load(io.BytesIO(file.getvalue()))(image)
        torch.testing.assert_close(logits, network(image), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet", "sa_dpunet"])
def test_onnx_takes_other_sizes(name, build_network):
    runtime = pytest.importorskip("onnxruntime")
    network, file = build_network(name), io.BytesIO()
    dynamic_axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(
        network, (torch.randn(1, 3, 32, 32),), file, input_names=["image"], dynamic_axes=dynamic_axes, dynamo=False
    )
    image = torch.randn(2, 3, 64, 32)
    (logits,) = runtime.InferenceSession(file.getvalue()).run(None, {"image": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(image), atol=1e-3, rtol=1e-3)
