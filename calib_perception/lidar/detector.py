"""The lidar detector: preprocessing, inference and postprocessing of ground-aligned points."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib_perception.detections import Detections3D, SensorStatistics
from calib_perception.errors import RuntimeFailure
from calib_perception.geometry.boxes import count_points_in_boxes
from calib_perception.geometry.covariance import transform_covariances
from calib_perception.geometry.ground import GroundPlane
from calib_perception.lidar.engine_check import generate_test_scan, require_same_candidates
from calib_perception.lidar.model import OUTPUT_LAYOUTS, LidarModel
from calib_perception.lidar.postprocessing import Candidates, resolve_headings
from calib_perception.lidar.preprocessing import Grid
from calib_perception.lidar.tensors import bind_tensors
from calib_perception.runtime.model import Network, PreprocessingRuntime, Runtime
from calib_perception.runtime.selection import open_runtime
from calib_perception.samples import compute_sample_statistics
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import DetectorSettings
from calib_perception.utils.arrays import Array
from calib_perception.utils.resources import SHIPPED_LIDAR_MODEL

_MIN_DEVICE_CAPACITY = 1 << 17
"""In points. For a larger scan, the CUDA graph is captured again with the next power of two."""


class LidarDetector:
    """A lidar model on one runtime. Points, shape (N, 3), have z as height above the ground."""

    def __init__(self, model: LidarModel, runtime: Runtime) -> None:
        self.model, self.runtime, self.description = model, runtime, runtime.description
        self._encoding, self._layout = model.manifest.input, OUTPUT_LAYOUTS[model.manifest.kind]
        self._bindings = bind_tensors(model.manifest, model.graph_path)
        self._input_buffer = self._encoding.allocate_tensor()
        self._cell_centres = self._encoding.compute_output_centres()
        self._device_runtime: Runtime | None = None
        self._device_capacity = 0

    def detect(self, points: Array, reflectance: Array | None = None) -> Candidates:
        """Return one candidate for each object, in descending score."""
        if isinstance(self.runtime, PreprocessingRuntime) and isinstance(self._encoding, Grid):
            return self.postprocess(self._run_on_device(self.runtime, points, reflectance))
        return self.postprocess(self.runtime.run(self.preprocess(points, reflectance)))

    def preprocess(self, points: Array, reflectance: Array | None = None) -> dict[str, Array]:
        """Return the graph's input, in a buffer that the next call overwrites."""
        tensor = self._encoding.rasterize_points(points, self._input_buffer, reflectance)
        return {self._bindings.input_name: tensor.reshape(self._bindings.input_shape)}

    def postprocess(
        self, outputs: Mapping[str, Array], min_score: float | None = None
    ) -> Candidates:
        """Decode the graph's outputs. `min_score` overrides the layout's minimum raw score."""
        tensors = {role: outputs[name] for role, name in self._bindings.output_names.items()}
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise RuntimeFailure(f"{self.description} gave values that are not finite")
        min_score = self._layout.min_score if min_score is None else min_score
        candidates = self._layout.decode(tensors, self._cell_centres, min_score)
        return replace(candidates, boxes=candidates.boxes - np.eye(7)[2] * self._encoding.ground_z)

    def build_detections(
        self, candidates: Candidates, cloud: Cloud, points: Array, ground: GroundPlane
    ) -> Detections3D:
        """Return uncalibrated detections. `points` are those of `cloud`, under `ground`."""
        boxes, flip_probabilities = resolve_headings(candidates)
        aligned_boxes, scores = ground.recentre_boxes(boxes), candidates.scores
        to_cloud_frame = np.eye(7)
        to_cloud_frame[:3, :3] = ground.rotation.T
        covariances = transform_covariances(candidates.covariances, to_cloud_frame)
        box_offsets = candidates.box_offsets @ to_cloud_frame.T
        return Detections3D(
            header=cloud.header,
            sensor_statistics=SensorStatistics(cloud.checksum, cloud.count_points_per_sector()),
            model_id=self.model.id,
            model_classes=self.model.classes,
            classes=np.array(self.model.classes)[candidates.labels],
            scores=scores,
            raw_scores=scores,
            ground_alignment=ground.ground_alignment,
            aligned_boxes=aligned_boxes,
            raw_aligned_boxes=aligned_boxes,
            covariances=covariances,
            raw_covariances=covariances,
            flip_probabilities=flip_probabilities,
            point_counts=count_points_in_boxes(boxes, points),
            samples=compute_sample_statistics(candidates.class_samples, box_offsets, boxes),
        )

    def _run_on_device(
        self, runtime: PreprocessingRuntime, points: Array, reflectance: Array | None
    ) -> dict[str, Array]:
        """Upload the points, and rasterize them in the same CUDA graph as the network."""
        if not self._device_runtime or len(points) > self._device_capacity:
            from calib_perception.lidar.networks.rasterization import (
                rasterize_scan,  # imports torch
            )

            assert isinstance(self._encoding, Grid)
            capacity = max(_MIN_DEVICE_CAPACITY, 1 << (len(points) - 1).bit_length())
            rasterize = partial(rasterize_scan, self._encoding, self._bindings.input_name)
            example = {"points": np.zeros((capacity, 4), np.float32), "count": np.array([capacity])}
            self._device_runtime = runtime.attach_preprocessor(rasterize, example)
            self._device_capacity = capacity
        table = np.zeros((len(points), 4), np.float32)
        table[:, :3], table[:, 3] = points, 0 if reflectance is None else reflectance
        return self._device_runtime.run({"points": table, "count": np.array([len(table)])})


def load_lidar_model(settings: DetectorSettings) -> LidarModel:
    """Load `settings.model` or else the shipped model, and check its graph against its manifest."""
    model = LidarModel.load(Path(settings.model or SHIPPED_LIDAR_MODEL).expanduser())
    bind_tensors(model.manifest, model.graph_path)  # its errors are clearer than a runtime's
    return model


def open_lidar_detector(model: LidarModel, settings: DetectorSettings) -> LidarDetector:
    """Open `model` on the runtime of `settings`, and run it once, as the first run is slow."""
    detector = LidarDetector(model, open_runtime(create_lidar_network(model), settings))
    detector.detect(np.empty((0, 3), np.float32))
    return detector


def create_lidar_network(model: LidarModel) -> Network:
    """Return `model` in the form that a runtime opens."""

    def build_torch_module() -> Any:
        from calib_perception.lidar.networks.loading import load_network

        return load_network(model)

    def detect_test_scan(runtime: Runtime) -> Candidates:
        detector = LidarDetector(model, runtime)
        inputs = detector.preprocess(generate_test_scan())
        return detector.postprocess(runtime.run(inputs), min_score=0.0)

    def compare_runtimes(runtime: Runtime, reference: Runtime) -> None:
        actual, expected = detect_test_scan(runtime), detect_test_scan(reference)
        require_same_candidates(actual, expected, runtime.description)

    graph = model.graph_path.read_bytes()
    return Network(graph, build_torch_module, compare_runtimes, model.manifest.reduced_precision)
