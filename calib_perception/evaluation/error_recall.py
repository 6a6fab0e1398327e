"""Error recall: how well the monitor's criteria rank frames by their detection errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from calib_perception.bags.recording import find_topics_by_type
from calib_perception.calibration.fitting.cross_validation import Folds
from calib_perception.detections import Detections
from calib_perception.evaluation.estimates import MetricEstimates, create_estimates, resample_drives
from calib_perception.evaluation.frames import FrameSource
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.ground_truth import Difficulty
from calib_perception.messages import cdr
from calib_perception.messages.common import decode_header
from calib_perception.metrics.labelled import LabelledFrames, match_detections
from calib_perception.metrics.matching import MatchRule, match_greedily
from calib_perception.metrics.resampling import Resamples, divide_or_nan
from calib_perception.monitor.disagreement import SensorRig
from calib_perception.monitor.monitor import FrameAssessment, FrameAssessor
from calib_perception.offline import chain
from calib_perception.offline.inputs import Selection
from calib_perception.offline.runner import FrameHandler, OfflineRunner
from calib_perception.settings.monitor import MonitorSettings
from calib_perception.utils.arrays import Array

SEVERITY, REFITTED, ORACLE = "severity", "severity_refitted", "best_possible"
RANDOM, DETECTION_COUNT, SCORE_VARIANCE = "random", "most_detections", "score_variance"
CURVE_FRACTIONS = np.linspace(0, 1, 51)
_TOP_FRACTIONS = {"caught_at_1": 0.01, "caught_at_5": 0.05, "caught_at_10": 0.1}
_EVALUATED_SENSOR = "the evaluated sensor"
_MIN_FRAMES, _MIN_BAD_BOX_IOU, _RESAMPLED_RANK_COUNT, _EM_ITERATIONS = 10, 0.1, 300, 300


def compute_criterion_scores(
    data: LabelledFrames, sources: Sequence[FrameSource], settings: MonitorSettings
) -> dict[str, Array]:
    """Score the frames, shape (F,), by each applicable criterion, in the labelled region only."""
    table, first_index = data.detections, 0
    rows = np.flatnonzero(data.is_covered & data.is_published)
    rows = rows[np.lexsort([-table.scores[rows], table.frame_indices[rows]])]
    spans = pairwise(np.searchsorted(table.frame_indices[rows], np.arange(len(data) + 1)).tolist())
    scores: dict[str, Array] = defaultdict(lambda: np.zeros(len(data)))
    for source in sources:
        outputs = [output for output, _ in source.frames]
        indices = {output.header.stamp_ns: i for i, output in enumerate(outputs, first_index)}
        frames = (table.fill_frame(o.drop_objects(), rows[slice(*next(spans))]) for o in outputs)
        for assessment in _assess_source(source, frames, settings):
            if (frame := assessment.frame).sensor == _EVALUATED_SENSOR:
                for criterion, score in assessment.evidence.items():
                    scores[criterion][indices[frame.detections.header.stamp_ns]] = score
        first_index += len(outputs)
    return {name: scores[name] for name in settings.criteria if name in scores}


def _assess_source(
    source: FrameSource, frames: Iterator[Detections], settings: MonitorSettings
) -> Iterator[FrameAssessment]:
    recording = source.recording
    others = [t for t in find_topics_by_type(recording, cdr.OBJECTS) if t.name != source.topic.name]
    if not others:  # the recording need not be read again
        assessor = FrameAssessor(replace(settings, sensors=(_EVALUATED_SENSOR,)), SensorRig())
        for detections in frames:
            yield from assessor.observe_frame(
                detections, detections.header.stamp_ns, _EVALUATED_SENSOR
            )
        return
    # The criterion `disagreement` needs the other sensors' recorded objects.
    by_stamp = {detections.header.stamp_ns: detections for detections in frames}

    def look_up_frame(payload: bytes, _: StaticTransforms) -> Detections | None:
        return by_stamp.get(header.stamp_ns) if (header := decode_header(payload)) else None

    handlers = [FrameHandler(source.topic, look_up_frame, _EVALUATED_SENSOR)]
    handlers += chain.create_object_handlers(others)
    info_topics = chain.list_camera_info_topics(recording)
    runner = OfflineRunner(recording, Selection(), handlers, info_topics)
    yield from chain.assess_frames(runner, settings)


def count_errors(data: LabelledFrames, rule: MatchRule, min_score: float) -> dict[str, Array]:
    """Count each frame's errors by type, shape (F,).

    A false positive that overlaps a false negative of its class is one bad box, and neither.
    """
    matches = match_detections(data, rule, Difficulty.HARD, data.detections.scores >= min_score)
    labels, pairs = data.labels, data.find_pairs()
    is_false_positive = matches.is_counted & (matches.matched_labels < 0)
    is_missed = matches.is_label_counted & np.isin(labels.classes, data.classes)
    is_missed[matches.matched_labels[matches.is_true_positive]] = False
    rows, columns, iou = pairs.detection_indices, pairs.label_indices, pairs.overlaps.iou
    is_near = (data.detections.classes[rows] == labels.classes[columns]) & (iou >= _MIN_BAD_BOX_IOU)
    eligible = np.flatnonzero(is_false_positive[rows] & is_missed[columns] & is_near)
    bad_pairs = match_greedily(eligible[np.argsort(-iou[eligible], kind="stable")], rows, columns)
    is_false_positive[rows[bad_pairs]] = is_missed[columns[bad_pairs]] = False
    return {
        "misses": np.bincount(labels.frame_indices[is_missed], minlength=len(data)),
        "false_alarms": np.bincount(data.frame_indices[is_false_positive], minlength=len(data)),
        "bad_boxes": np.bincount(data.frame_indices[rows[bad_pairs]], minlength=len(data)),
    }


class FrameRanking:
    """F frames by descending score, with ties interpolated. Results are for R resamples."""

    def __init__(self, scores: Array, resamples: Resamples) -> None:
        distinct, self._ranks = np.unique(-scores, return_inverse=True)
        self._resamples, self._rank_count = resamples, len(distinct)

    def compute_recall(self, errors: Array, fractions: Array) -> Array:
        """Compute the fraction of `errors` (F,) in the top `fractions` (K,) of frames; (R, K)."""
        curves = zip(self._compute_cdfs(None), self._compute_cdfs(errors), strict=True)
        return np.array([np.interp(fractions, selected, recall) for selected, recall in curves])

    def compute_auroc(self, errors: Array) -> Array:
        """Compute the AUROC of separating frames with an error from those without; shape (R,)."""
        curves = zip(self._compute_cdfs(errors == 0), self._compute_cdfs(errors > 0), strict=True)
        return np.array([np.diff(fpr) @ (tpr[1:] + tpr[:-1]) / 2 for fpr, tpr in curves])

    def _compute_cdfs(self, weights: Array | None) -> list[Array]:
        ranks, rank_count = self._ranks, self._rank_count
        exact = Resamples.create_identity(len(ranks)).histogram(ranks, rank_count, weights)
        # Coarser ranks, finest at the top, are accurate enough for a confidence interval.
        coarse_ranks = (np.sqrt(ranks / rank_count) * _RESAMPLED_RANK_COUNT).astype(int)
        resampled = self._resamples.histogram(coarse_ranks, _RESAMPLED_RANK_COUNT, weights)[1:]
        sums = (np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)]) for counts in (exact, resampled))
        return [cdf for totals in sums for cdf in divide_or_nan(totals, totals[:, -1:])]


def fit_criterion_weights(scores: Array, errors: Array, prior: Array, prior_count: float) -> Array:
    """Fit a Poisson regression of `errors` (F,) on criterion `scores` (F, C) by EM.

    Each weight is shrunk towards its `prior` by `prior_count` pseudo-errors. An intercept absorbs
    the errors that no criterion predicts, and is not returned.
    """
    design = np.column_stack([scores, np.ones(len(errors))])
    prior = np.append(np.maximum(prior, 1e-3), errors.mean() / 2 + 1e-3)
    weights, exposure = prior, design.sum(axis=0) + prior_count / prior
    design, errors = design[errors > 0], errors[errors > 0]
    for _ in range(_EM_ITERATIONS):
        weights = (weights * ((errors / (design @ weights)) @ design) + prior_count) / exposure
    return weights[:-1]


def _fit_folds(scores: Array, errors: Array, prior: Array, drives: Array) -> tuple[Array, Array]:
    """Return each frame's expected errors out of fold, and the weights fitted on all frames."""
    folds, expected = Folds.from_drives(drives, np.ones(len(drives))), np.empty(len(errors))
    # A drive's errors are strongly correlated, so the prior has the weight of one drive.
    prior_count = errors.sum() / len(folds.train_masks)
    for fold, is_train in enumerate(folds.train_masks):
        weights = fit_criterion_weights(scores[is_train], errors[is_train], prior, prior_count)
        expected[folds.fold_indices == fold] = scores[folds.fold_indices == fold] @ weights
    return expected, fit_criterion_weights(scores, errors, prior, prior_count)


@dataclass(frozen=True)
class ErrorRecall:
    """The detection errors at or above `min_score`, and their recall by each ranking of frames."""

    min_score: float
    errors: dict[str, int]
    rankings: dict[str, MetricEstimates]
    curves: dict[str, list[float]]
    """The recall at each of `CURVE_FRACTIONS` of the frames."""
    refitted_weights: dict[str, float]

    @classmethod
    def from_criterion_scores(
        cls,
        data: LabelledFrames,
        criterion_scores: dict[str, Array],
        rule: MatchRule,
        min_score: float,
        settings: MonitorSettings,
    ) -> "ErrorRecall":
        """Rank the frames by severity, by each criterion and by the baselines."""
        errors_by_type = count_errors(data, rule, min_score)
        errors = np.sum(list(errors_by_type.values()), axis=0)
        totals = {name: int(counts.sum()) for name, counts in errors_by_type.items()}
        if len(data) < _MIN_FRAMES or not (errors.any() and criterion_scores):
            return cls(min_score, totals, {}, {}, {})
        table = np.column_stack(list(criterion_scores.values()))
        weights = np.array([settings.criteria[name].weight for name in criterion_scores])
        out_of_fold, refitted = _fit_folds(table, errors, weights, data.drives)
        scores, mask = data.detections.scores, data.is_covered & data.is_published
        frames = data.frame_indices
        frame_scores = {
            SEVERITY: table @ weights,
            REFITTED: out_of_fold,
            **criterion_scores,
            RANDOM: np.zeros(len(data)),
            DETECTION_COUNT: np.bincount(frames, mask & (scores >= min_score), len(data)),
            SCORE_VARIANCE: np.bincount(frames, mask * scores * (1 - scores), len(data)),
            ORACLE: errors,
        }
        resamples, rankings, curves = resample_drives(data.drives)[0], {}, {}
        fractions = np.concatenate([list(_TOP_FRACTIONS.values()), CURVE_FRACTIONS])
        for name, values in frame_scores.items():
            ranking = FrameRanking(values, resamples)
            recalls = ranking.compute_recall(errors, fractions)
            auroc = {} if errors.all() else {"auroc": ranking.compute_auroc(errors)}
            top_recalls = dict(zip(_TOP_FRACTIONS, recalls.T, strict=False))
            rankings[name] = create_estimates(auroc, len(data))
            rankings[name] |= create_estimates(top_recalls, int(errors.sum()))
            curves[name] = recalls[0, len(_TOP_FRACTIONS) :].round(4).tolist()
        refitted_weights = dict(zip(criterion_scores, refitted.round(3).tolist(), strict=True))
        return cls(min_score, totals, rankings, curves, refitted_weights)
