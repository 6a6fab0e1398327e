"""The DETR detector: from an image to uncalibrated 2D detections."""

import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import expit

from calib_perception.camera.detr_model import Canvas, DetrModel, generate_inputs
from calib_perception.camera.instances import COCO_CLASS_IDS, Instances, merge_cyclists
from calib_perception.detections import Detections2D
from calib_perception.errors import InputError, RuntimeFailure, RuntimeUnavailableError
from calib_perception.geometry.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from calib_perception.runtime.graphs import set_input_shapes
from calib_perception.runtime.model import Network, PreprocessingRuntime, Runtime
from calib_perception.runtime.selection import open_runtime, require_runtime, resolve_runtime_name
from calib_perception.sensors.image import Picture
from calib_perception.settings.groups import NetworkSettings
from calib_perception.utils.arrays import Array
from calib_perception.utils.files import translate_field_errors

log = logging.getLogger(__name__)

CLASSES = tuple(name for name in COCO_CLASS_IDS if name != "truck")
"""DETR's trucks count as cars: most are vans or large cars, which a calibrated score would hide."""
_DUPLICATE_IOU = 0.7
_MAX_CACHED_CANVASES = 6
_TOLERANCES = {"logits": 0.25, "boxes": 0.05}
"""The maximum median difference between a new engine's outputs and the FP32 graph's."""

ImageRunner = Callable[[Image.Image], dict[str, Array]]


class DetrDetector:
    """Runs DETR. The runtime for each canvas is opened on the first image that needs it."""

    classes = CLASSES
    default_map_path: Path | None = None

    def __init__(self, model: DetrModel, settings: NetworkSettings) -> None:
        self.model, self.model_id, self._settings = model, model.id, settings
        self.description = f"{resolve_runtime_name(settings)}, from the first image on"
        require_runtime(settings)
        self._get_runtime = lru_cache(_MAX_CACHED_CANVASES)(self._open_runtime)
        self._get_runner = lru_cache(_MAX_CACHED_CANVASES)(self._create_runner)

    def detect(self, picture: Picture) -> Detections2D:
        """Return uncalibrated detections, with boxes in the image's pixels."""
        outputs = self._get_runner(picture.image.size)(picture.image)
        instances = decode_queries(outputs["logits"], outputs["boxes"], picture.image.size)
        instances = instances.filter_by_score()
        instances = instances.merge_duplicates(instances.compute_box_ious() > _DUPLICATE_IOU)
        instances = merge_cyclists(instances, self.classes).filter_by_score()
        return instances.to_detections(picture, self.classes, self.model_id)

    def _create_runner(self, image_size: tuple[int, int]) -> ImageRunner:
        canvas = Canvas.from_image_size(*image_size, self.model.manifest.pixels)
        return create_image_runner(self._get_runtime(canvas), canvas, image_size)

    def _open_runtime(self, canvas: Canvas) -> Runtime:
        try:
            runtime = open_runtime(create_detr_network(self.model, canvas), self._settings)
        except InputError as error:  # an invalid model must not be reported as an invalid frame
            raise RuntimeUnavailableError(f"cannot run {self.model.directory}: {error}") from None
        self.description = f"{runtime.description}, at {canvas.columns} x {canvas.rows}"
        log.info("the camera's runtime is %s", self.description)
        return runtime


def create_image_runner(
    runtime: Runtime, canvas: Canvas, image_size: tuple[int, int]
) -> ImageRunner:
    """Return a function from an image of (width, height) to graph outputs. A GPU also resizes."""
    constants = {"places": canvas.compute_position_embedding()}
    if not isinstance(runtime, PreprocessingRuntime):
        return lambda image: runtime.run({"pixels": canvas.resize_image(image), **constants})
    from calib_perception.camera.networks.detr import resize_to_canvas

    raw = {"image": np.zeros((*image_size[::-1], 3), np.uint8)}
    resizing_runtime = runtime.attach_preprocessor(resize_to_canvas, raw, constants)
    return lambda image: resizing_runtime.run({"image": np.asarray(image)})


def decode_queries(logits: Array, box_logits: Array, image_size: tuple[int, int]) -> Instances:
    """Decode logits (S, queries, 92) and (S, queries, 4) for an image of (width, height)."""
    if not (np.isfinite(logits).all() and np.isfinite(box_logits).all()):
        raise RuntimeFailure("the network's output is not finite; set precision to fp32")
    odds = np.exp(logits - logits.max(axis=2, keepdims=True))
    coco_probabilities = odds / odds.sum(axis=2, keepdims=True, dtype=float)
    probabilities = coco_probabilities[..., [COCO_CLASS_IDS[name] for name in CLASSES]]
    probabilities[..., CLASSES.index("car")] += coco_probabilities[..., COCO_CLASS_IDS["truck"]]
    probabilities[..., CLASSES.index("cyclist")] = 0
    boxes = xyxy_to_cxcywh(cxcywh_to_xyxy(expit(box_logits.astype(float))).clip(0, 1))
    return Instances(probabilities.swapaxes(0, 1), boxes.swapaxes(0, 1) * np.tile(image_size, 2))


def create_detr_network(model: DetrModel, canvas: Canvas) -> Network:
    """Prepare `model` for any runtime, with its input shapes fixed at `canvas`."""

    def build_module() -> Any:
        from calib_perception.camera.networks.detr import load_detr_module

        return load_detr_module(model.weights_path)

    def verify(runtime: Runtime, reference: Runtime) -> None:
        actual, expected = runtime.run(example), reference.run(example)
        for name, tolerance in _TOLERANCES.items():
            errors = np.abs(actual[name] - expected[name])
            if not (np.isfinite(errors).all() and np.median(errors) <= tolerance):
                detail = f"{name} differ by {np.median(errors):.3f}, with tolerance={tolerance}"
                raise RuntimeFailure(f"{runtime.description} disagrees with the graph: {detail}")

    example = generate_inputs(canvas, seed=9)
    with translate_field_errors(model.graph_path):
        graph = set_input_shapes(model.graph_path.read_bytes(), example)
    return Network(graph, build_module, verify, True, model.manifest.int8_ranges)
