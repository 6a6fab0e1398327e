"""A test client for a live ROS graph."""

from collections import defaultdict
from contextlib import contextmanager

from rcl_interfaces.srv import GetParameters, SetParameters
from rclpy.parameter import Parameter

from calib_perception.messages import cdr
from calib_perception.playback.player import open_player
from calib_perception.playback.private_graph import spawn_nodes

PERCEPTION_NODES = ("lidar_detector", "corner_case_monitor", "recorder")


class GraphClient:
    """A player, the nodes' processes by name, and the received messages by topic name."""

    def __init__(self, player, processes, received):
        self.player, self.processes, self.received = player, processes, received

    def wait_until(self, condition, timeout_s=30):
        assert self.player.spin(timeout_s, until=condition), self.player.statuses

    def publish_and_wait(self, topic_name, data, output_names):
        """Publish a frame and wait for its outputs, so that no test depends on timing."""
        counts = {name: len(self.received[name]) + 1 for name in output_names}
        self.player.publish(topic_name, data)
        self.wait_until(lambda: all(len(self.received[name]) == counts[name] for name in counts))

    def publish_until_received(self, topic_name, data, output_name, timeout_s=30):
        """Publish a frame repeatedly, for a node whose subscription may not have matched yet."""
        self.wait_until(
            lambda: self.player.publish(topic_name, data) or bool(self.received[output_name]),
            timeout_s,
        )

    def wait_for_status(self, node_name):
        """Return the node's next diagnostics."""
        self.player.statuses.pop(node_name, None)
        self.wait_until(lambda: node_name in self.player.statuses, 10)
        return self.player.statuses[node_name]

    def wait_for_problem(self, node_name, text):
        self.wait_until(lambda: text in (self.player.statuses[node_name].problem or ""))

    def get_diagnostic(self, node_name, key):
        return self.player.statuses[node_name].values[key]

    def get_parameters(self, node_name, *names):
        request = GetParameters.Request(names=names)
        service_name = f"/{node_name}/get_parameters"
        return self.player.call_service(GetParameters, service_name, request).values

    def set_parameter(self, node_name, name, value):
        parameter = Parameter(name, value=value).to_parameter_msg()
        request = SetParameters.Request(parameters=[parameter])
        service_name = f"/{node_name}/set_parameters"
        return self.player.call_service(SetParameters, service_name, request).results[0]


@contextmanager
def open_client(processes, outputs=()):
    """Yield a client of running nodes, which is subscribed to the topics `outputs`."""
    received = defaultdict(list)
    with open_player(processes, lambda name, data: received[name].append(data), outputs) as player:
        yield GraphClient(player, processes, received)


@contextmanager
def start_graph(settings, nodes, outputs=(), inputs=(), ros_arguments=(), reliable=True):
    """Start `nodes`, advertise the topics `inputs`, and yield a client once they are ready."""
    with (
        spawn_nodes(settings, nodes, ros_arguments) as processes,
        open_client(processes, outputs) as client,
    ):
        for topic in inputs:
            client.player.advertise(topic, reliable)
        client.player.wait_until_ready()
        yield client


def strip_padding(messages, type_name):
    """Serialize received messages again, without the padding that DDS adds."""
    return [cdr.encode_message(cdr.decode_message(data, type_name)) for data in messages]
