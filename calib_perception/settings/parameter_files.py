"""ROS parameter files and NAME:=VALUE assignments: section matching, typo detection and output."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from calib_perception.errors import InputError
from calib_perception.settings.declaration import (
    flatten_settings,
    format_suggestion,
    replace_settings,
)
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import parse_sensors
from calib_perception.utils.files import read_yaml

log = logging.getLogger(__name__)

NODE_NAMES = tuple(member.name for member in fields(Settings) if is_dataclass(member.default))
_SECTION_KEY = "ros__parameters"
BUILTIN_PARAMETERS = ("use_sim_time", "start_type_description_service", "qos_overrides.")
"""Every ROS node has these, and `ros2 param dump` writes them."""
SENSORS_PREFIX = "sensors."
_WILDCARDS = {"*": r"/\w+", "**": r"(/\w+)*"}
_MIN_TYPO_LENGTH = 6
"""A shorter name is often one edit from another package's, as `mode` is from `model`."""


@dataclass(frozen=True)
class ParameterEntry:
    """One parameter of a file. `selector` holds the section's namespace tokens and node name."""

    selector: tuple[str, ...]
    name: str
    value: Any

    @property
    def node(self) -> str:
        return self.selector[-1]

    @property
    def section(self) -> str:
        return "/" + "/".join(self.selector)

    @property
    def is_wildcard(self) -> bool:
        return self.node in _WILDCARDS

    @property
    def namespace(self) -> str | None:
        """The section's namespace, or None if it has a wildcard."""
        if self.selector == ("**",) or _WILDCARDS.keys() & self.selector[:-1]:
            return None
        return "/" + "/".join(self.selector[:-1])

    def applies_to(self, namespace: str, node: str) -> bool:
        """Return whether ROS passes this parameter to `node` in `namespace`."""
        pattern = "".join(_WILDCARDS.get(token, f"/{re.escape(token)}") for token in self.selector)
        return bool(re.fullmatch(pattern, "/" + f"{namespace.strip('/')}/{node}".lstrip("/")))


def read_entries(path: Path) -> Iterator[ParameterEntry]:
    """Yield the parameters of a ROS parameter file."""
    for key, value in _flatten_tree(read_yaml(path)):
        selector, separator, name = key.partition(f".{_SECTION_KEY}.")
        if not (separator and (tokens := re.findall(r"[^./]+", selector))):
            raise InputError(f"{path} must have the form NODE: {_SECTION_KEY}: NAME: VALUE")
        yield ParameterEntry(tuple(tokens), name, value)


def _select_values(
    entries: Sequence[ParameterEntry], node: str, namespace: str | None
) -> dict[str, Any]:
    """Return the values that `entries`, which are all for `node`, set in `namespace`.

    With no `namespace`, the entries may name any one, or several that have equal values.
    """
    entries = sorted(entries, key=lambda entry: not entry.is_wildcard)  # a node name overrides
    if namespace is not None:
        return {entry.name: entry.value for entry in entries if entry.applies_to(namespace, node)}
    named = {entry.namespace for entry in entries if entry.namespace is not None}
    # Beside `/car/front/NODE`, `/car/**` is a parent namespace and not another vehicle.
    candidates = {
        entry.namespace
        for entry in entries
        if entry.namespace is not None
        and not (entry.node == "**" and any(n.startswith(f"{entry.namespace}/") for n in named))
    }
    first, *others = (
        {e.name: e.value for e in entries if e.namespace is None or e.applies_to(candidate, node)}
        for candidate in candidates or {"/"}
    )
    if any(values != first for values in others):
        raise InputError(
            f"{node} has different parameters in the namespaces "
            f"{' and '.join(sorted(candidates))}. Choose one with --namespace"
        )
    return first


def _check_names(
    entries: Sequence[ParameterEntry], names_by_node: Mapping[str, Collection[str]], path: Path
) -> None:
    """Reject a misspelt node or wildcard parameter; warn of names that may be another package's.

    A parameter in a section that names its node is validated by that node's declarations.
    """
    declared = {name for names in names_by_node.values() for name in names}
    warnings = []
    for entry in entries:
        if entry.node in names_by_node or entry.name.startswith(BUILTIN_PARAMETERS):
            continue
        if not entry.is_wildcard:
            subject, name, known = f"the node {entry.section}", entry.node, set(names_by_node)
        elif entry.name not in declared and not entry.name.startswith(SENSORS_PREFIX):
            subject, name, known = f"{entry.name} under {entry.section}", entry.name, declared
        else:
            continue
        hint = format_suggestion(name, known, min_similarity=0.8)
        if not (entry.is_wildcard or entry.name in declared or hint):
            continue
        if intended := next((other for other in sorted(known) if is_typo(name, other)), None):
            raise InputError(f"{subject} would have no effect; did you mean {intended}?")
        warnings.append(f"{subject} is not this package's, and has no effect on it{hint}")
    for warning in dict.fromkeys(warnings):
        log.warning("%s: %s", path, warning)


def is_typo(name: str, intended: str) -> bool:
    """Return whether the names differ by case, one edit or a swap, but not a plural or a digit."""
    if name.lower() == intended.lower():
        return name != intended
    name, intended = name.lower(), intended.lower()
    if len(name) < _MIN_TYPO_LENGTH or re.sub(r"\d|s$", "", name) == intended.removesuffix("s"):
        return False
    start = _count_common_prefix(name, intended)
    end = _count_common_prefix(name[start:][::-1], intended[start:][::-1])
    actual, expected = name[start : len(name) - end], intended[start : len(intended) - end]
    return max(len(actual), len(expected)) == 1 or (len(actual) == 2 and actual == expected[::-1])


def _count_common_prefix(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _flatten_tree(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, subtree in tree.items():
            yield from _flatten_tree(subtree, f"{key}.{name}" if key else str(name))
    else:
        yield key, tree


def apply_parameter_file(
    settings: Settings, path: Path, namespace: str | None = None, allow_unrelated: bool = False
) -> Settings:
    """Apply a parameter file as ROS would in `namespace` or, with None, in the one that it names.

    A file with no parameters for this package's nodes is rejected, unless `allow_unrelated`.
    """
    entries = list(read_entries(path))
    names_by_node = {node: flatten_settings(getattr(settings, node)) for node in NODE_NAMES}
    values: dict[str, Any] = {}
    try:
        _check_names(entries, names_by_node, path)
        for node, names in names_by_node.items():
            node_entries = [
                entry
                for entry in entries
                if (entry.name in names if entry.is_wildcard else entry.node == node)
                and not entry.name.startswith(BUILTIN_PARAMETERS)
            ]
            selected = _select_values(node_entries, node, namespace)
            values |= {f"{node}.{name}": value for name, value in selected.items()}
            if namespace is not None:
                _check_namespace([e for e in node_entries if e.node == node], namespace, path)
        sensor_entries = [e for e in entries if e.is_wildcard and e.name.startswith(SENSORS_PREFIX)]
        sensor_values = _select_values(sensor_entries, "sensors", namespace)
        settings = replace_settings(settings, _coerce_floats(values))
        if sensor_values:
            settings = replace(settings, sensors=parse_sensors(sensor_values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not (allow_unrelated or any(_applies_to_package(entry, namespace) for entry in entries)):
        scope = "" if namespace is None else f" in the namespace {namespace}"
        raise InputError(f"{path} has no parameters for {', '.join(NODE_NAMES)}{scope}")
    return settings


def _applies_to_package(entry: ParameterEntry, namespace: str | None) -> bool:
    if namespace is None:
        return entry.is_wildcard or entry.node in NODE_NAMES
    return any(entry.applies_to(namespace, node) for node in NODE_NAMES)


def _check_namespace(entries: list[ParameterEntry], namespace: str, path: Path) -> None:
    """Warn if all the entries that name one node are for other namespaces."""
    if entries and not any(entry.applies_to(namespace, entry.node) for entry in entries):
        message = "%s: %s has no effect in the namespace /%s; /**/%s applies in all"
        log.warning(message, path, entries[0].section, namespace.strip("/"), entries[0].node)


def apply_assignment(settings: Settings, assignment: str) -> Settings:
    """Apply one NODE.NAME:=VALUE. VALUE is parsed as YAML, unless the setting is a string."""
    name, separator, text = assignment.partition(":=")
    if not separator:
        raise InputError(f"-p must be NODE.NAME:=VALUE, not {assignment!r}")
    is_string = isinstance(flatten_settings(settings).get(name), str)
    try:
        value = text if is_string else yaml.safe_load(text)
    except yaml.YAMLError:
        raise InputError(f"cannot parse the value in {assignment!r}") from None
    return replace_settings(settings, _coerce_floats({name: value}))


def dump_parameter_file(group: Any) -> str:
    """Serialize one node's settings as a parameter file that applies to any node."""
    return yaml.safe_dump({"/**": {_SECTION_KEY: flatten_settings(group)}}, allow_unicode=True)


def list_changes(settings: Settings, node: str) -> dict[str, Any]:
    """Return the parameters of `node` that differ from their defaults, with tuples as lists."""
    defaults = flatten_settings(getattr(Settings(), node))
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in flatten_settings(getattr(settings, node)).items()
        if value != defaults[name]
    }


def dump_changed_parameters(settings: Settings) -> str:
    """Serialize all non-default settings, `budget` and `min_severity` as a parameter file."""
    changes = {node: list_changes(settings, node) for node in NODE_NAMES}
    for name in ("budget", "min_severity"):
        changes["corner_case_monitor"][name] = getattr(settings.corner_case_monitor, name)
    sections = {f"/**/{node}": {_SECTION_KEY: values} for node, values in changes.items() if values}
    sensors = {
        sensor.name: {"type": sensor.type, "topic": sensor.topic, **dict(sensor.overrides)}
        for sensor in settings.sensors
    }
    if sensors:
        sections["/**"] = {_SECTION_KEY: {"sensors": sensors}}
    return yaml.safe_dump(sections, allow_unicode=True, sort_keys=False)


def _coerce_floats(values: dict[str, Any]) -> dict[str, Any]:
    """Parse strings of float settings in place: PyYAML reads 1e3 as a string, ROS as a number."""
    defaults = flatten_settings(Settings())
    for name, value in values.items():
        if isinstance(value, str) and isinstance(defaults.get(name), float):
            with suppress(ValueError):
                values[name] = float(value)
    return values
