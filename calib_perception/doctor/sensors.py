"""Checks of a running vehicle's sensor topics: types, QoS, frames, clocks and transforms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from calib_perception.doctor.checks import FAIL, WARN, Finding
from calib_perception.errors import InputError
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import decode_cloud, decode_image, get_cloud_remedy
from calib_perception.nodes.topic_statistics import MAX_SKEW_S, TopicStatistics, describe_skew
from calib_perception.offline.inputs import is_derived_image
from calib_perception.settings.sensors import COMPRESSED_SUFFIX

_SENSOR_MESSAGE_TYPES = cdr.POINT_CLOUD, cdr.IMAGE, cdr.COMPRESSED_IMAGE


@dataclass
class TopicObservation:
    """What was received on one sensor topic."""

    is_reliable: bool
    statistics: TopicStatistics = field(default_factory=TopicStatistics)
    latest_frame: bytes | None = None
    no_input_reason: str | None = None
    rate_hz: float = 0.0


@dataclass
class TopicSurvey:
    """The type of every published topic, the observed sensor topics, and /tf_static."""

    types: dict[str, str] = field(default_factory=dict)
    topics: dict[str, TopicObservation] = field(default_factory=dict)
    transforms: StaticTransforms = StaticTransforms()


def select_sensor_topics(types: Mapping[str, str], requested: Sequence[str] = ()) -> list[str]:
    """Return the `requested` sensor topics, or else all, preferring raw to compressed images."""
    names = [name for name, type_name in types.items() if type_name in _SENSOR_MESSAGE_TYPES]
    if requested:
        absolute_names = map(topics.to_absolute_name, requested)
        variants = (name if name in names else name + COMPRESSED_SUFFIX for name in absolute_names)
        return [name for name in variants if name in names]
    duplicates = {name + COMPRESSED_SUFFIX for name in names}
    return [name for name in names if name not in duplicates and not is_derived_image(name)]


def check_sensors(survey: TopicSurvey, names: Sequence[str], base_frame: str) -> Iterator[Finding]:
    """Check that the topics in `names`, or else a point cloud, are published and usable."""
    for name in map(topics.to_absolute_name, names):
        if survey.topics.keys().isdisjoint({name, name + COMPRESSED_SUFFIX}):
            type_name = survey.types.get(name, "")
            available = ", ".join(select_sensor_topics(survey.types)) or "none"
            fix = get_cloud_remedy(type_name) or f"name one of the published sensors: {available}"
            text = f"{name} is a {type_name}" if type_name else f"nothing publishes {name}"
            yield Finding("topics", text, FAIL, fix)
    if not (names or any(survey.types[name] == cdr.POINT_CLOUD for name in survey.topics)):
        fixes = (
            f"{n} is a {t}. {r}" for n, t in survey.types.items() if (r := get_cloud_remedy(t))
        )
        fix = next(fixes, "start the driver, in the same ROS_DOMAIN_ID")
        yield Finding("topics", "nothing publishes a point cloud", WARN, fix)
    for name in survey.topics:
        yield from _check_topic(survey, name, base_frame)


def _check_topic(survey: TopicSurvey, name: str, base_frame: str) -> Iterator[Finding]:
    observation, is_cloud = survey.topics[name], survey.types[name] == cdr.POINT_CLOUD
    reliability = "reliable" if observation.is_reliable else "best effort"
    yield Finding("QoS", f"{name} is {reliability}, which `reliability: auto` follows")
    if not (data := observation.latest_frame):
        yield Finding("topics", f"{name} is silent", FAIL, observation.no_input_reason or "")
        return
    try:
        if is_cloud:
            cloud = decode_cloud(data)
            header, content = cloud.header, f"{len(cloud.points):,} returns of {cloud.layout}"
        else:
            picture = decode_image(data, survey.types[name])
            header, content = picture.header, "{} x {} pixels".format(*picture.image.size)
    except InputError as error:
        yield Finding("topics", f"{name} cannot be read", FAIL, str(error))
        return
    statistics = observation.statistics
    rate = f"{observation.rate_hz:.1f} Hz, {statistics.loss_fraction:.0%} lost"
    text = f"{name}: {rate}, {len(data) / 1e6:.1f} MB; {content}"
    yield Finding("topics", text).require(not statistics.warning, "apply the DDS fixes", WARN)
    if abs(statistics.skew_s) > MAX_SKEW_S:
        fix = "detection is unaffected, but other nodes' TF lookups are: use PTP, or the host clock"
        yield Finding("clock", f"{name}: {describe_skew(statistics.skew_s)}", WARN, fix)
    is_linked = bool(survey.transforms.lookup_transform(header.frame_id, base_frame))
    state = "linked" if is_linked else "not linked"
    text = f"{header.frame_id!r} is {state} to {base_frame} on /tf_static"
    use = "a lidar whose z is not up" if is_cloud else "comparison with a lidar"
    yield Finding("TF", text).require(is_linked, f"publish the extrinsics, which {use} needs", WARN)
