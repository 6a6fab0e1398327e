"""A settings group, exposed as a node's ROS parameters and preserved across a respawn."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from rcl_interfaces import msg
from rclpy.node import Node
from rclpy.parameter import Parameter

from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import encode_settings
from calib_perception.nodes.executables import PARAMETER_DIRECTORY_VARIABLE
from calib_perception.nodes.transport import create_qos, import_message_class
from calib_perception.settings.declaration import SettingSpec, iter_settings, replace_settings
from calib_perception.settings.parameter_files import (
    BUILTIN_PARAMETERS,
    SENSORS_PREFIX,
    ParameterEntry,
    is_typo,
    read_entries,
)
from calib_perception.utils.files import replace_json

T = TypeVar("T")

_USE_SIM_TIME = "use_sim_time"  # declared by rclpy, and therefore not a setting


class NodeParameters(Generic[T]):
    """A node's settings, which are also published on a latched topic so that clips record them.

    `values` is replaced atomically on each change, so any thread may read it. `on_change` receives
    the new values and the names that were set, and may reject them with InputError.
    """

    def __init__(
        self, node: Node, defaults: T, on_change: Callable[[T, Set[str]], None] = lambda *_: None
    ) -> None:
        self.is_started = True
        """While true, changes to settings that are not live are rejected."""
        self._node, self._on_change, self._logger = node, on_change, node.get_logger()
        self._specs = {name: spec for name, spec, _ in iter_settings(defaults)}
        overrides = self._read_overrides()
        self._store = _ParameterStore(node.get_fully_qualified_name())
        restored = dict(self._store.values)
        for name, value in restored.items():
            self._logger.info(f"{name} is {value}, as it was set before the respawn")
        if _USE_SIM_TIME in restored:
            node.set_parameters([Parameter(_USE_SIM_TIME, value=restored.pop(_USE_SIM_TIME))])
        self.values = replace_settings(defaults, overrides | restored)
        for name, spec, value in iter_settings(self.values):
            initial = list(value) if isinstance(value, tuple) else value
            node.declare_parameter(name, initial, _create_descriptor(spec), ignore_override=True)
        node.add_on_set_parameters_callback(self._on_set_parameters)
        self._get_metadata: Callable[[], Mapping[str, object]] = dict
        topic, qos = topics.to_relative_name(topics.SETTINGS), create_qos(1, latched=True)
        self._publisher = node.create_publisher(import_message_class(cdr.STRING), topic, qos)
        self._publish_settings()

    def set_metadata_provider(self, get_metadata: Callable[[], Mapping[str, object]]) -> None:
        """Publish the result of `get_metadata` with the settings, now and after each change."""
        self._get_metadata = get_metadata
        self._publish_settings()

    def _read_overrides(self) -> dict[str, Any]:
        """Return the overrides intended for this node, and warn of probable typos."""
        node_name = self._node.get_name()
        entries = list(_read_command_line(node_name, sys.argv))
        for section in {entry.section for entry in entries if is_typo(entry.node, node_name)}:
            self._logger.warning(f"{section} does not apply to {node_name}; is it misspelt?")
        intended = {*self._specs, *(entry.name for entry in entries if entry.node == node_name)}
        overrides = {}
        for name, parameter in self._node._parameter_overrides.items():
            if name.startswith((*BUILTIN_PARAMETERS, SENSORS_PREFIX)):
                continue
            if name in intended:
                overrides[name] = parameter.value
            else:  # not an error: a /** section also applies to other packages' nodes
                self._logger.warning(f"there is no parameter {name}; it has no effect")
        return overrides

    def _publish_settings(self) -> None:
        metadata = self._get_metadata()
        self._publisher.publish(encode_settings(self._node.get_name(), self.values, metadata))

    def _on_set_parameters(self, parameters: list[Any]) -> Any:
        changes = {p.name: p.value for p in parameters if p.name in self._specs}
        try:
            values = replace_settings(self.values, changes)
            for name in changes:
                if self.is_started and not self._specs[name].live:
                    raise InputError(f"{name} is read only at startup")
            self._on_change(values, changes.keys())
        except InputError as error:
            return msg.SetParametersResult(successful=False, reason=str(error))
        self.values = values
        self._publish_settings()
        for name, value in changes.items():
            self._logger.info(f"{name} is now {value}")
        clock_changes = {p.name: p.value for p in parameters if p.name == _USE_SIM_TIME}
        try:
            self._store.update(changes | clock_changes)
        except OSError as error:
            self._logger.error(f"a respawn will revert the new parameters: {error}")
        return msg.SetParametersResult(successful=True)


class _ParameterStore:
    """The parameters that were set at run time, in one JSON file per node, under launch only."""

    def __init__(self, node_path: str) -> None:
        directory = os.environ.get(PARAMETER_DIRECTORY_VARIABLE)
        self._path = Path(directory, f"{quote(node_path, '')}.json") if directory else None
        self.values: dict[str, Any] = {}
        if self._path and self._path.exists():
            self.values = json.loads(self._path.read_bytes())

    def update(self, values: Mapping[str, Any]) -> None:
        """Store new values atomically. Raises OSError if the file cannot be written."""
        self.values |= values
        if self._path:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)  # /tmp may have been cleaned
            replace_json(self._path, self.values)


def _read_command_line(node_name: str, arguments: Sequence[str]) -> Iterator[ParameterEntry]:
    """Yield the entries of each parameter file, and each `-p` as an entry for `node_name`."""
    for option, value in pairwise(arguments):
        if option in ("-p", "--param"):
            name, _, text = value.partition(":=")
            yield ParameterEntry((node_name,), name.rpartition(":")[2], text)
        elif option == "--params-file":
            with suppress(InputError):  # ROS has accepted a syntax that read_entries does not
                yield from list(read_entries(Path(value)))


def _create_descriptor(spec: SettingSpec) -> Any:
    suffix = "" if spec.live else "; read only at startup"
    descriptor = msg.ParameterDescriptor(
        description=spec.description,
        additional_constraints=spec.describe_constraint() + suffix,
        dynamic_typing=isinstance(spec.default, float),  # accept 1 for 1.0
    )
    if spec.limits and isinstance(spec.default, float):
        low, high = map(float, spec.limits)
        descriptor.floating_point_range = [msg.FloatingPointRange(from_value=low, to_value=high)]
    elif spec.limits:
        low, high = map(int, spec.limits)
        descriptor.integer_range = [msg.IntegerRange(from_value=low, to_value=high)]
    return descriptor
