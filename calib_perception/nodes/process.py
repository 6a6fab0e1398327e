"""Startup, signal handling and shutdown of a node's process."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from calib_perception.messages import cdr, topics
from calib_perception.nodes.dds import select_dds_profile


def run_node(create_node: Callable[[], Node]) -> None:
    """Spin until SIGINT or SIGTERM.

    A node releases its resources in an optional `close` method, and not in `destroy_node`: from
    Kilted on, rclpy also calls that on a node whose constructor has raised.
    """
    # rclpy's handlers raise at arbitrary points, and launch often sends a second signal.
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    _init_rclpy()
    logging.getLogger("calib_perception").addHandler(_RosLogHandler())
    logging.getLogger("calib_perception").setLevel(logging.INFO)
    cdr.precompile_types(topics.TYPES.values())
    try:
        node = create_node()
        with open_executor(node) as executor:
            try:
                while not stop.is_set():
                    executor.spin_once(timeout_sec=0.25)
            finally:
                if hasattr(node, "close"):
                    node.close()
    finally:
        rclpy.try_shutdown()


@contextmanager
def open_executor(node: Node) -> Iterator[Any]:
    """Yield an executor for `node`. On exit, destroy both while their context is still valid."""
    executor = SingleThreadedExecutor(context=node.context)
    try:
        executor.add_node(node)
        yield executor
    finally:
        executor.shutdown()
        node.destroy_node()


@contextmanager
def open_private_context() -> Iterator[Any]:
    """Yield a private rclpy context that ignores the command's arguments and signals."""
    context = rclpy.Context()
    _init_rclpy(args=[], context=context)
    try:
        yield context
    finally:
        context.try_shutdown()


def _init_rclpy(**options: Any) -> None:
    """Initialize rclpy with the DDS profile that launch selects, for `ros2 run` and `doctor`."""
    os.environ.update(select_dds_profile(os.environ))
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO, **options)


class _RosLogHandler(logging.Handler):
    """Forwards the Python log records of the ROS-independent stages to the ROS logger."""

    def emit(self, record: logging.LogRecord) -> None:
        logger = rclpy.logging.get_logger("calib_perception")
        if record.levelno >= logging.WARNING:
            logger.warning(record.getMessage())
        else:
            logger.info(record.getMessage())
