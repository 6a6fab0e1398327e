"""The camera benchmark's rows and workloads."""

import json

import numpy as np
import pytest

from calib_perception.messages.objects import decode_objects


@pytest.mark.filterwarnings("ignore")
def test_bench_camera_runs_the_workload_that_each_row_names(command, detr, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("onnxruntime")
    outputs = []

    def run_once(workload, is_warm=False):
        outputs.append(workload())
        return {"index": len(outputs) - 1}

    module = "calib_perception.benchmarks.camera"
    monkeypatch.setattr(f"{module}.measure_latency", run_once)
    monkeypatch.setattr(f"{module}.measure_allocation", lambda _: {"peak MB": 1})
    monkeypatch.setattr(f"{module}.SAMPLE_COUNT", 1)
    option = f"camera_detector.model:={detr.directory}"
    command("bench", "camera", "-p", option, "-o", tmp_path / "camera.json")
    rows = json.loads((tmp_path / "camera.json").read_text())["milliseconds"]
    assert ["peak MB" in row for row in rows.values()] == [True] * 5 + [False] * 5
    output_by_row = {name: outputs[row["index"]] for name, row in rows.items()}

    for name, expected_size in {
        "whole frame, 1242 x 375": [1242, 375],
        "whole frame, FP32": [1242, 375],
        "whole frame, 640 x 480": [640, 480],
        "whole frame, 1920 x 1080 JPEG": [1920, 1080],
        "whole frame, 3840 x 2160": [3840, 2160],
    }.items():
        _, objects = output_by_row[name]
        assert decode_objects(objects).image_size.tolist() == expected_size
    sampled = next(iter(output_by_row["network alone"].values()))
    unsampled = next(iter(output_by_row["network alone, with no sampling"].values()))
    assert sampled.size == 16 * unsampled.size
    onnx_logits, _ = output_by_row["one stock pass, FP32 in ONNX Runtime"]
    torch_logits, _ = output_by_row["one stock pass, FP32 in transformers"]
    np.testing.assert_allclose(onnx_logits, torch_logits.numpy(), atol=0.02)
    assert len(output_by_row["1 stock passes, FP32 in transformers"]) == 1
