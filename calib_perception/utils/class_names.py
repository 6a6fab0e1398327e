"""Normalization and remapping of external class ids to lower-case class names."""

from dataclasses import dataclass
from functools import lru_cache

from calib_perception.errors import InputError


@dataclass(frozen=True)
class ClassNameMap:
    """The `class_map` setting, as (source, target) pairs of normalized class names."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "ClassNameMap":
        """Parse a string such as "0=car, Person=pedestrian"."""
        targets: dict[str, str] = {}
        for entry in filter(str.strip, text.split(",")):
            names = entry.split("=")
            if len(names) != 2 or not all(map(str.strip, names)):
                raise InputError(f"class_map entry {entry.strip()!r} must have the form FROM=TO")
            source, target = map(normalize_class_name, names)
            if targets.setdefault(source, target) != target:
                raise InputError(f"class_map maps {source} to both {targets[source]} and {target}")
        return cls(tuple(targets.items()))

    def __call__(self, class_ids: list[str]) -> list[str]:
        targets = dict(self.pairs)
        return [targets.get(name, name) for name in map(normalize_class_name, class_ids)]

    def __str__(self) -> str:
        return ", ".join(map("=".join, self.pairs))


@lru_cache(maxsize=1024)
def normalize_class_name(class_id: str) -> str:
    """Convert a class id to lower case with single spaces. A blank id becomes "unknown"."""
    return " ".join(class_id.lower().split()) or "unknown"
