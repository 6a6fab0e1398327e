"""Settings as frozen dataclasses whose fields carry their unit, range and description."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from difflib import get_close_matches
from typing import Any, TypeVar

from calib_perception.errors import InputError

T = TypeVar("T")

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    tuple: "a list of strings",
}


@dataclass(frozen=True)
class SettingSpec:
    """The declaration of one setting. A running node accepts a new value only if it is `live`."""

    default: Any
    description: str
    unit: str | None = None
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    live: bool = True

    def describe_constraint(self) -> str:
        """Describe the allowed values, as in "a number from 0 to 50 m"."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        text = _TYPE_DESCRIPTIONS[type(self.default)]
        if self.limits:
            text += f" from {self.limits[0]:g} to {self.limits[1]:g} {self.unit or ''}"
        return text.rstrip()

    def validate_value(self, name: str, raw_value: Any) -> Any:
        """Return `raw_value` converted to the setting's type, or raise InputError."""
        value, value_type = raw_value, type(self.default)
        if (value_type, type(value)) in ((float, int), (tuple, list)):
            value = value_type(value)
        if isinstance(value, str) and value.strip().lower() in (*self.choices, "none"):
            value = value.strip().lower()
        if (
            type(value) is not value_type
            or (self.choices and value not in self.choices)
            or (self.limits and not self.limits[0] <= value <= self.limits[1])
            or (value_type is tuple and not all(item and isinstance(item, str) for item in value))
        ):
            raise InputError(f"{name} must be {self.describe_constraint()}, not {raw_value!r}")
        return value


def setting(default: T, description: str, **options: Any) -> T:
    """Declare a field, like `dataclasses.field`. `options` are the fields of `SettingSpec`."""
    spec = SettingSpec(default, description, **options)
    return field(default=default, metadata={"setting": spec})


def iter_settings(group: Any, prefix: str = "") -> Iterator[tuple[str, SettingSpec, Any]]:
    """Yield the dotted name, declaration and value of each setting in a group, recursively."""
    for member in fields(group):
        value = getattr(group, member.name)
        if is_dataclass(value):
            yield from iter_settings(value, f"{prefix}{member.name}.")
        elif member.metadata:
            yield prefix + member.name, member.metadata["setting"], value


def flatten_settings(group: Any) -> dict[str, Any]:
    """Return a group's values by dotted name."""
    return {name: value for name, _, value in iter_settings(group)}


def replace_settings(group: T, values: Mapping[str, Any]) -> T:
    """Return a copy of a group with new values, by dotted name. Raises if any is invalid."""
    specs = {name: spec for name, spec, _ in iter_settings(group)}
    for name, value in values.items():
        if name not in specs:
            raise InputError(f"there is no setting {name}{format_suggestion(name, specs)}")
        group = _replace_nested(group, name, specs[name].validate_value(name, value))
    return group


def format_suggestion(name: str, candidates: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return a message suffix that suggests the closest candidate, if one is similar enough."""
    matches = get_close_matches(name, candidates, 1, min_similarity)
    return f"; did you mean {matches[0]}?" if matches else ""


def _replace_nested(group: Any, dotted_name: str, value: Any) -> Any:
    name, _, nested_name = dotted_name.partition(".")
    if nested_name:
        value = _replace_nested(getattr(group, name), nested_name, value)
    return replace(group, **{name: value})
