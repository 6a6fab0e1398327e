"""The baselines of the speed benchmarks. Each is a workload that runs one forward pass."""

import os
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from calib_perception.benchmarks.timing import Workload
from calib_perception.lidar.model import PIXOR
from calib_perception.lidar.networks.loading import build_network
from calib_perception.runtime.model import Network
from calib_perception.runtime.onnx_export import export_onnx
from calib_perception.training.recipe import Recipe
from calib_perception.utils.arrays import Array


def create_onnx_workload(graph: bytes, inputs: Mapping[str, Array], thread_count: int) -> Workload:
    """Run the ONNX `graph` in ONNX Runtime, on the CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def create_pillars_workload(thread_count: int) -> Workload:
    """Run PointPillars' backbone with random weights, on KITTI's grid of only the 69 m ahead."""
    inputs = {"canvas": np.random.default_rng(0).random((1, 64, 496, 432), np.float32)}
    graph = export_onnx(_PointPillarsBackbone(), inputs, ("features",))
    return create_onnx_workload(graph, inputs, thread_count)


def create_pixor_workload(thread_count: int) -> Workload:
    """Run PIXOR in torch with random weights, on the paper's grid."""
    torch.set_num_threads(thread_count)
    manifest = Recipe.from_document({"preset": PIXOR}).to_manifest()
    network = build_network(manifest).eval()
    grid = torch.from_numpy(manifest.input.allocate_tensor()[None])
    return torch.no_grad()(lambda: network(grid))


def create_eager_workload(network: Network, inputs: Mapping[str, Array]) -> Workload:
    """Run `network` on the GPU in FP16, with its upload and download, and no CUDA graph."""
    module = network.build_torch_module()
    module = module.to("cuda", torch.float16, memory_format=torch.channels_last)

    def run_network() -> list[Tensor]:
        tensors = (torch.from_numpy(array).cuda() for array in inputs.values())
        outputs = module(*(x.half() if x.is_floating_point() else x for x in tensors))
        return [output.cpu() for output in outputs]

    return torch.no_grad()(run_network)


class _PointPillarsBackbone(nn.Module):
    """Lang et al. 2019, arXiv 1812.05784, with neither its pillar encoder nor its head."""

    def __init__(self) -> None:
        super().__init__()
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for in_width, width, depth, scale in ((64, 64, 4, 1), (64, 128, 6, 2), (128, 256, 6, 4)):
            layers = [nn.Conv2d(in_width, width, 3, 2, 1)]
            layers += [nn.Conv2d(width, width, 3, 1, 1) for _ in range(depth - 1)]
            self.down.append(nn.Sequential(*(nn.Sequential(conv, nn.ReLU()) for conv in layers)))
            self.up.append(nn.Sequential(nn.ConvTranspose2d(width, 128, scale, scale), nn.ReLU()))

    def forward(self, canvas: Tensor) -> tuple[Tensor]:
        features = []
        for down, up in zip(self.down, self.up, strict=True):
            canvas = down(canvas)
            features.append(up(canvas))
        return (torch.cat(features, dim=1),)
