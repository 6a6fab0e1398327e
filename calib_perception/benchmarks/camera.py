"""The latency from a serialized image to serialized outputs, against stock DETR."""

import io
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from calib_perception.benchmarks.baselines import create_eager_workload, create_onnx_workload
from calib_perception.benchmarks.timing import Workload, measure_allocation, measure_latency
from calib_perception.camera import detr_model
from calib_perception.camera.detr_detector import create_detr_network, create_image_runner
from calib_perception.camera.detr_model import INPUT_NAMES, OUTPUT_NAMES, REPOSITORY, REVISION
from calib_perception.camera.instances import SAMPLE_COUNT
from calib_perception.camera.networks.detr import load_detr_module
from calib_perception.detections import Header
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr
from calib_perception.messages.sensor_data import encode_compressed_image, encode_image
from calib_perception.runtime.onnx_export import export_onnx
from calib_perception.runtime.selection import open_runtime, resolve_runtime_name
from calib_perception.settings.groups import CameraSettings
from calib_perception.stages.detectors import CameraStage

_HEADER, _IMAGE_SIZE = Header(0, "camera"), (1242, 375)


def measure_camera_speed(image: Image.Image, settings: CameraSettings) -> dict[str, Any]:
    """Measure on all cores. Stock DETR gets the same canvas, and only its network is timed."""
    settings = replace(settings, threads=(thread_count := len(os.sched_getaffinity(0))))
    model, image = detr_model.load_detr_model(settings), image.resize(_IMAGE_SIZE)
    stage, fp32_stage = CameraStage(settings), CameraStage(replace(settings, precision="fp32"))
    frames = {
        "whole frame, 1242 x 375": _create_frame_workload(stage, image),
        "whole frame, FP32": _create_frame_workload(fp32_stage, image),
        "whole frame, 640 x 480": _create_frame_workload(stage, image.resize((640, 480))),
        "whole frame, 1920 x 1080 JPEG": _create_frame_workload(
            stage, image.resize((1920, 1080)), is_jpeg=True
        ),
        "whole frame, 3840 x 2160": _create_frame_workload(stage, image.resize((3840, 2160))),
    }

    canvas = detr_model.Canvas.from_image_size(*_IMAGE_SIZE, model.manifest.pixels)
    pixels = canvas.resize_image(image)
    inputs = dict(zip(INPUT_NAMES, (pixels, canvas.compute_position_embedding()), strict=True))
    network = create_detr_network(model, canvas)
    runtime = open_runtime(network, settings)
    graph = export_onnx(load_detr_module(model.weights_path, 0, 1), inputs, OUTPUT_NAMES)
    no_dropout_runtime = open_runtime(replace(network, graph=graph), settings)

    torch.set_num_threads(thread_count)
    stock = _StockDetr().eval().requires_grad_(False)
    normalized = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / 58 - 2, np.float32)
    stock_inputs, stock_tensor = {"pixels": normalized}, torch.from_numpy(normalized)
    networks: dict[str, Workload] = {
        "network alone": lambda: runtime.run(inputs),
        "network alone, with no sampling": lambda: no_dropout_runtime.run(inputs),
        "one stock pass, FP32 in ONNX Runtime": create_onnx_workload(
            export_onnx(stock, stock_inputs, OUTPUT_NAMES), stock_inputs, thread_count
        ),
        "one stock pass, FP32 in transformers": lambda: stock(stock_tensor),
    }
    if resolve_runtime_name(settings) != "cpu":
        run_image = create_image_runner(runtime, canvas, _IMAGE_SIZE)
        networks["pixels to queries, on the GPU"] = lambda: run_image(image)
        networks["network alone, in eager torch"] = create_eager_workload(network, inputs)

    rows = {name: measure_latency(run) | measure_allocation(run) for name, run in frames.items()}
    rows |= {name: measure_latency(run) for name, run in networks.items()}
    rows[f"{SAMPLE_COUNT} stock passes, FP32 in transformers"] = measure_latency(
        lambda: [stock(stock_tensor) for _ in range(SAMPLE_COUNT)], is_warm=True
    )
    return {"runtime": runtime.description, "milliseconds": rows}


def _create_frame_workload(
    stage: CameraStage, image: Image.Image, is_jpeg: bool = False
) -> Workload:
    data, type_name = encode_image(_HEADER, image), cdr.IMAGE
    if is_jpeg:
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        data, type_name = (
            encode_compressed_image(_HEADER, "jpeg", file.getvalue()),
            cdr.COMPRESSED_IMAGE,
        )

    def process_frame() -> list[bytes]:
        encoders = stage.process(data, type_name, StaticTransforms()).encoders
        return [encoders[name]() for name in ("detections", "objects")]

    return process_frame


class _StockDetr(torch.nn.Module):
    def __init__(self) -> None:
        detr_model.configure_hub_client()
        from transformers import DetrForObjectDetection

        super().__init__()
        self.network = DetrForObjectDetection.from_pretrained(REPOSITORY, revision=REVISION)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.network(pixels)
        return outputs.logits, outputs.pred_boxes
