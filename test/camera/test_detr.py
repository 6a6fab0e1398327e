"""The DETR network, detector and model directory."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from factories import HEADER
from PIL import Image

from calib_perception.camera.detr_detector import CLASSES, create_detr_network, decode_queries
from calib_perception.camera.detr_model import REPOSITORY, REVISION, Canvas, load_detr_model
from calib_perception.errors import InputError, RuntimeFailure, RuntimeUnavailableError
from calib_perception.messages.objects import decode_objects, encode_objects
from calib_perception.pipeline import CameraPipeline
from calib_perception.runtime.cpu import CpuRuntime
from calib_perception.runtime.engines import build_engine
from calib_perception.runtime.graphs import convert_to_fp16
from calib_perception.sensors.image import Picture
from calib_perception.settings.groups import CameraSettings
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

SMALL_CANVAS = Canvas(224, 192)


def detect_confident(pipeline, image):
    return pipeline.process(Picture(HEADER, image)).filter_by_score(0.5)


def test_canvas_approximates_the_pixel_count_and_aspect_ratio(rng):
    for width, height in rng.integers(400, 2000, (200, 2)):
        canvas = Canvas.from_image_size(width, height, 480_000)
        assert canvas.rows * canvas.columns == pytest.approx(480_000, rel=0.07)
        assert abs(np.log(canvas.columns / canvas.rows * height / width)) < 0.23
    assert Canvas.from_image_size(1242, 375, 480_000) == Canvas(384, 1248)


def test_truck_probability_is_added_to_car():
    logits = np.zeros((16, 1, 92), np.float32)
    logits[..., [3, 8]] = 10, 12  # COCO's car and truck
    instances = decode_queries(logits, np.zeros((16, 1, 4), np.float32), (200, 100))
    assert (CLASSES[instances.labels[0]], instances.scores[0]) == (
        "car",
        pytest.approx(1, abs=0.001),
    )
    assert instances.boxes[0, 0].tolist() == [100, 50, 100, 50]


@pytest.mark.filterwarnings("ignore")
def test_network_without_dropout_matches_transformers(detr, portrait):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from calib_perception.camera.networks.detr import load_detr_module

    pixels = SMALL_CANVAS.resize_image(portrait)
    processor = transformers.AutoImageProcessor.from_pretrained(REPOSITORY, revision=REVISION)
    reference = transformers.DetrForObjectDetection.from_pretrained(
        REPOSITORY, revision=REVISION
    ).eval()
    with torch.no_grad():
        expected = reference(
            processor(pixels[0], do_resize=False, return_tensors="pt").pixel_values
        )
        logits, boxes = load_detr_module(detr.weights_path, 0)(
            *map(torch.tensor, (pixels, SMALL_CANVAS.compute_position_embedding()))
        )
    assert (logits - expected.logits).abs().max() < 5e-3
    assert (boxes.sigmoid() - expected.pred_boxes).abs().max() < 1e-3


def test_pedestrian_has_varying_samples_and_a_calibrated_covariance(camera_pipeline, portrait):
    detections = detect_confident(camera_pipeline, portrait)
    assert detections.classes.tolist() == ["pedestrian"]
    assert detections.boxes[0] == pytest.approx([256, 310, 512, 580], abs=30)
    assert detections.samples.counts[0] >= 16
    assert detections.samples.box_deviations.min() > 0 < detections.samples.class_spread[0]
    assert np.linalg.eigvalsh(detections.covariances).min() > 0
    assert encode_objects(detect_confident(camera_pipeline, portrait)) == encode_objects(detections)
    assert decode_objects(encode_objects(detections)).image_size.tolist() == [512, 600]
    inflated = replace(detections, raw_covariances=detections.raw_covariances * 100)
    assert np.array_equal(
        camera_pipeline.calibration_map.apply(inflated).covariances, detections.covariances
    )


def test_boxes_and_covariances_scale_with_the_image_and_scores_do_not(camera_pipeline, portrait):
    small, large = (
        detect_confident(camera_pipeline, portrait.resize((512 * scale, 600 * scale)))
        for scale in (1, 5)
    )
    assert large.boxes == pytest.approx(5 * small.boxes, rel=0.01)
    assert large.covariances[0].diagonal() == pytest.approx(
        25 * small.covariances[0].diagonal(), rel=0.25
    )
    assert large.scores == pytest.approx(small.scores, abs=0.02)


@pytest.mark.parametrize("size", [(2001, 611), (601, 1103), (977, 900)])
def test_boxes_are_in_image_pixels_for_any_aspect_ratio(camera_pipeline, portrait, size):
    corner = size[0] * 2 // 3 - 128, size[1] - 300
    (image := Image.new("RGB", size)).paste(portrait.reduce(2), corner)
    expected = detect_confident(camera_pipeline, portrait).boxes[0] / 2 + [*corner, 0, 0]
    assert detect_confident(camera_pipeline, image).boxes[0] == pytest.approx(expected, abs=20)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2)])
def test_blank_image_has_no_confident_detection(camera_pipeline, size):
    detections = detect_confident(camera_pipeline, Image.new("RGB", size))
    assert decode_objects(encode_objects(detections)).boxes.shape == (0, 4)


def test_reduced_precision_matches_fp32(detr, camera_pipeline, portrait):
    fp32_pipeline = CameraPipeline(CameraSettings(model=str(detr.directory), precision="fp32"))
    expected = detect_confident(fp32_pipeline, portrait)
    detections = detect_confident(camera_pipeline, portrait)
    assert detections.boxes == pytest.approx(expected.boxes, abs=4)
    assert detections.scores == pytest.approx(expected.scores, abs=0.03)


def test_graph_builds_in_tensorrt(detr):
    trt, graph = (
        pytest.importorskip("tensorrt_rtx"),
        create_detr_network(detr, Canvas(384, 1248)).graph,
    )
    assert 0.4 * len(graph) < len(build_engine(trt, graph, use_fp16=True)) < 0.7 * len(graph)


def test_verification_accepts_fp16_and_torch_and_rejects_a_clipped_graph(detr):
    torch = pytest.importorskip("torch")
    from calib_perception.runtime.device import open_torch
    from calib_perception.runtime.quantization import quantize_to_int8

    network = create_detr_network(detr, SMALL_CANVAS)
    reference = CpuRuntime(network.graph, 2, False)
    network.verify_runtime(CpuRuntime(convert_to_fp16(network.graph), 2, False), reference)
    network.verify_runtime(open_torch(network, False, torch.device("cpu")), reference)
    narrow_ranges = {name: limit / 20 for name, limit in network.int8_ranges.items()}
    clipped = quantize_to_int8(network.graph, narrow_ranges)
    with pytest.raises(RuntimeFailure, match="disagrees with the graph"):
        network.verify_runtime(CpuRuntime(clipped, 2, False), reference)


def test_exported_model_runs_without_torch_or_the_hub_client(command, detr, tmp_path):
    assert detr.id in command("export", "detr", "-o", tmp_path / "model")
    script = f"""
import sys
sys.modules["torch"] = sys.modules["huggingface_hub"] = None
from PIL import Image
from calib_perception.pipeline import CameraPipeline, CameraSettings, Picture
pipeline = CameraPipeline(CameraSettings(model={str(tmp_path / "model")!r}, runtime="cpu"))
print(pipeline.process(Picture(None, Image.new("RGB", (64, 48)))).model_id)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == detr.id, result.stderr


def test_failed_download_gives_a_remedy_and_leaves_no_files(detr, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(RuntimeFailure, match="run `export detr` on another machine"):
        load_detr_model(CameraSettings(model_cache=str(tmp_path / "cache")))
    assert not list((tmp_path / "cache").iterdir())


def test_lidar_model_and_corrupt_graph_are_rejected(detr, portrait, tmp_path):
    with pytest.raises(InputError, match="is a lidar_close_up model, not camera_detr"):
        CameraPipeline(CameraSettings(model=str(SHIPPED_LIDAR_MODEL)))
    manifest = json.loads((detr.directory / "manifest.json").read_text())
    (tmp_path / "graph.onnx").write_bytes(b"not a graph")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RuntimeUnavailableError, match=r"graph\.onnx is malformed"):
        detect_confident(
            CameraPipeline(CameraSettings(model=str(tmp_path), calibration="none")), portrait
        )


@pytest.mark.parametrize("size", [(200, 150), (641, 479), (1600, 1200)])
def test_device_resize_matches_cpu_resize(detr, portrait, size):
    torch = pytest.importorskip("torch")
    from calib_perception.camera.detr_detector import create_image_runner
    from calib_perception.camera.networks.detr import resize_to_canvas
    from calib_perception.runtime.device import open_torch

    image, inputs = (
        portrait.resize(size),
        {"pixels": torch.from_numpy(SMALL_CANVAS.resize_image(portrait) * 0)},
    )
    resize_to_canvas({"image": torch.from_numpy(np.array(image))}, inputs)
    assert (
        np.abs(inputs["pixels"].numpy().astype(int) - SMALL_CANVAS.resize_image(image)).mean() < 1
    )
    if size == (641, 479):
        runtime = open_torch(create_detr_network(detr, SMALL_CANVAS), False, torch.device("cpu"))
        actual = create_image_runner(runtime, SMALL_CANVAS, size)(image)
        expected = runtime.run(
            {
                "pixels": SMALL_CANVAS.resize_image(image),
                "places": SMALL_CANVAS.compute_position_embedding(),
            }
        )
        assert np.median(np.abs(actual["logits"] - expected["logits"])) < 0.1
