"""Subscribe to a running vehicle's sensors for a few seconds. Nothing is published."""

import time
from collections.abc import Callable, Mapping

import rclpy
from rclpy.qos import ReliabilityPolicy

from calib_perception.bags.recording import Topic
from calib_perception.doctor.sensors import TopicObservation, TopicSurvey
from calib_perception.messages import topics
from calib_perception.messages.rig import merge_transforms
from calib_perception.nodes.diagnostics import record_frame_arrival
from calib_perception.nodes.process import open_executor, open_private_context
from calib_perception.nodes.transport import AdaptiveSubscription, subscribe_latched

_POLL_INTERVAL_S, _MAX_POLLS = 1.0, 8
"""Polling ends when two polls agree. On a busy computer, discovery takes several seconds."""


def survey_topics(seconds: float, select: Callable[[Mapping[str, str]], list[str]]) -> TopicSurvey:
    """Observe the topics that `select` returns, given every published topic's type by name."""
    survey = TopicSurvey()

    def on_transforms(data: bytes) -> None:
        survey.transforms = merge_transforms(survey.transforms, data)

    def on_frame(topic: Topic, data: bytes) -> None:
        survey.topics[topic.name].latest_frame = data
        record_frame_arrival(node, survey.topics[topic.name].statistics, data)

    def spin_for(duration_s: float) -> None:
        deadline = time.monotonic() + duration_s
        while (remaining_s := deadline - time.monotonic()) > 0:
            executor.spin_once(timeout_sec=remaining_s)

    with (
        open_private_context() as context,
        open_executor(node := rclpy.create_node("doctor", context=context)) as executor,
    ):
        subscribe_latched(node, topics.STATIC_TRANSFORMS, on_transforms)
        selected: list[str] = []
        for _ in range(_MAX_POLLS):
            spin_for(_POLL_INTERVAL_S)
            names = (name for name, _ in node.get_topic_names_and_types())
            publishers = {name: node.get_publishers_info_by_topic(name) for name in names}
            survey.types = {name: info[0].topic_type for name, info in publishers.items() if info}
            previous, selected = selected, select(survey.types)
            if selected and selected == previous:
                break
        subscriptions = {}
        for name in selected:
            policies = {publisher.qos_profile.reliability for publisher in publishers[name]}
            survey.topics[name] = TopicObservation(policies == {ReliabilityPolicy.RELIABLE})
            subscriptions[name] = AdaptiveSubscription(node, name, on_frame, 5, survey.types[name])
        spin_for(seconds if subscriptions else 0)
        for name, observation in survey.topics.items():
            observation.rate_hz = observation.statistics.get_input_rate(time.monotonic())
            if not observation.latest_frame:
                observation.no_input_reason = subscriptions[name].describe_no_input("frame")
    return survey
