"""Train the close-up network's last layer, which predicts true positives, with CaPE."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from calib_perception.detections import Detections, Header
from calib_perception.errors import InputError, InvalidValueError
from calib_perception.geometry.transforms import Transform
from calib_perception.ground_truth import GroundTruth
from calib_perception.lidar.detector import LidarDetector, create_lidar_network
from calib_perception.lidar.model import LidarModel
from calib_perception.lidar.networks.close_up import CloseUpNetwork
from calib_perception.lidar.networks.loading import load_network
from calib_perception.metrics.labelled import LabelledFrames, match_detections
from calib_perception.offline.labels import LabelledCloud
from calib_perception.pipeline import LidarPipeline
from calib_perception.runtime.device import open_torch
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.settings.groups import NO_CALIBRATION, DetectorSettings
from calib_perception.training.cape import TensorLoader, cape, early_stop
from calib_perception.training.data import TrainingData
from calib_perception.training.empirical import ESTIMATORS
from calib_perception.training.recipe import Recipe
from calib_perception.training.scenes import IGNORED, TrainingScene
from calib_perception.training.serialization import write_model
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import softmax_with_background

log = logging.getLogger(__name__)

BATCH_SIZE = 256


class ScoreHead(nn.Module):
    """The class layer as a binary classifier of true positives."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        """Map features and one-hot classes, shape (N, F + C), to logits, shape (N,)."""
        features, one_hot = inputs.split([self.layer.in_features, self.layer.out_features], dim=1)
        logits = self.layer(features)
        other_logits = functional.pad(logits.masked_fill(one_hot > 0, -torch.inf), (0, 1))
        return (logits * one_hot).sum(dim=1) - other_logits.logsumexp(dim=1)


@dataclass(frozen=True, eq=False)
class ScoreDataset:
    """A model's N detections in labelled frames, and their `ScoreHead` inputs, (N, F + C)."""

    frames: LabelledFrames
    inputs: Array

    def create_loader(self, batch_size: int = 0) -> TensorLoader:
        """Return a loader of inputs and true-positive flags, without the ignored detections."""
        matches = match_detections(self.frames)
        targets = matches.is_true_positive[matches.is_counted]
        return TensorLoader.from_arrays(self.inputs[matches.is_counted], targets, batch_size)


class FeatureExtractor:
    """Runs a model as its node does, and captures its last layer's inputs with a forward hook."""

    def __init__(self, model: LidarModel) -> None:
        network = load_network(model)
        if not isinstance(network, CloseUpNetwork):
            raise InputError(f"CaPE needs a close_up model, not {model.manifest.kind}")
        self.head, self._classes = ScoreHead(deepcopy(network.class_head)), np.array(model.classes)
        network.class_head.register_forward_hook(self._capture_features)
        hooked = replace(create_lidar_network(model), build_torch_module=lambda: network)
        detector = LidarDetector(model, open_torch(hooked, False, torch.device("cpu")))
        self._pipeline = LidarPipeline(DetectorSettings(calibration=NO_CALIBRATION), detector)

    def extract_from_clouds(self, frames: Sequence[LabelledCloud]) -> ScoreDataset:
        """Extract a data set from labelled scans."""
        results = ((*self._detect(f.cloud, f.extrinsics), f.ground_truth) for f in frames)
        return _collect_dataset(results, len(frames))

    def extract_from_scenes(self, scenes: Sequence[TrainingScene]) -> ScoreDataset:
        """Extract a data set from the labelled regions of training scenes."""
        return _collect_dataset(map(self._detect_in_scene, scenes), len(scenes))

    def _detect_in_scene(self, scene: TrainingScene) -> tuple[Detections, Array, GroundTruth]:
        detections, inputs = self._detect(Cloud(Header(0, ""), scene.points[:, :3]), None)
        labels = GroundTruth.plain(self._classes[scene.labels.clip(min=0)], scene.boxes)
        labels = replace(labels, ignored=scene.labels == IGNORED)
        is_labelled = scene.is_labelled(detections.boxes)
        return detections.select(is_labelled), inputs[is_labelled], labels

    def _detect(self, cloud: Cloud, extrinsics: Transform | None) -> tuple[Detections, Array]:
        detections = self._pipeline.process_scan(cloud, extrinsics).raw_detections
        # A detection has the score of its best proposal, which identifies that proposal's row.
        rows = np.abs(detections.raw_scores[:, None] - self._scores).argmin(axis=1)
        one_hot = detections.classes[:, None] == self._classes
        return detections, np.concatenate([self._features[rows], one_hot], 1, dtype=np.float32)

    def _capture_features(self, _: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
        self._features = inputs[0].mean(dim=0).numpy()
        self._scores = softmax_with_background(logits.double().numpy()).mean(axis=0).max(axis=1)


def calibrate_head(network: nn.Module, recipe: Recipe, data: TrainingData) -> None:
    """Train the score head in place on the network's detections: early stopping, then CaPE."""
    assert isinstance(network, CloseUpNetwork)
    with tempfile.TemporaryDirectory() as directory:
        model = write_model(network, recipe.to_manifest(), Path(directory, "model"))
        extractor = FeatureExtractor(model)
        training = extractor.extract_from_scenes(data.all_scenes).create_loader(BATCH_SIZE)
        validation = extractor.extract_from_clouds(data.validation).create_loader()
    if not (len(training) and len(validation)):
        raise InputError(
            f"CaPE needs detections, and the network makes {len(training)} in the training frames "
            f"and {len(validation)} in the validation frames; train for more steps"
        )
    torch.manual_seed(recipe.seed)
    losses = early_stop(extractor.head, training, validation)
    try:
        cape_losses = cape(extractor.head, training, validation, ESTIMATORS[recipe.cape])
    except InvalidValueError as error:
        raise InputError(f"too few detections for CaPE: {error}") from None
    message = "validation loss on %d detections: %.4f trained, %.4f early-stopped, %.4f with CaPE"
    log.info(message, len(validation), losses[0], min(losses), min(cape_losses))
    network.class_head.load_state_dict(extractor.head.layer.state_dict())


def _collect_dataset(
    results: Iterable[tuple[Detections, Array, GroundTruth]], count: int
) -> ScoreDataset:
    results = tqdm(results, "detecting", count, leave=False, unit="scan", mininterval=2)
    detections, inputs, labels = zip(*results, strict=True)
    frames = LabelledFrames.of(list(zip(detections, labels, strict=True)))
    return ScoreDataset(frames, np.concatenate(inputs))
