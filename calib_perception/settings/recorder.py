"""Settings of the clip recorder."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from calib_perception.errors import InputError
from calib_perception.settings.declaration import setting

_RATE_LIMIT = re.compile(r"((?:/?[A-Za-z_]\w*)(?:/\w+)*)\s*=\s*(\d*\.?\d+(?:e-?\d+)?)")


@dataclass(frozen=True)
class RecorderSettings:
    """Settings of the recorder: its topics, clip window, and memory and disk limits."""

    directory: str = setting(
        "~/.ros/calib_perception/clips",
        "Output directory of the node's clips. `replay` and `demo` use `OUT/clips`.",
        live=False,
    )
    topics: tuple[str, ...] = setting(
        ("lidar/points", "lidar/objects", "lidar/detections", "/tf", "/tf_static"),
        "Topics recorded in addition to `corner_cases` and `perception_settings`.",
        live=False,
    )
    cameras: bool = setting(
        True,
        "Launch and `replay` add each camera's images, info, objects and detections to `topics`.",
        live=False,
    )
    rate_limits: str = setting(
        "", "Maximum rates in Hz by topic, as in `camera/image=2, /tf=20`.", live=False
    )
    seconds_before: float = setting(3.0, "Time recorded before a flag.", unit="s", limits=(0, 600))
    seconds_after: float = setting(2.0, "Time recorded after a flag.", unit="s", limits=(0, 600))
    longest_clip: float = setting(
        30.0, "Maximum duration of a clip of overlapping flag windows.", unit="s", limits=(1, 3600)
    )
    memory_limit: float = setting(
        3072.0,
        "Limit on all buffered messages; above it, messages are dropped and counted.",
        unit="MB",
        limits=(1, 262144),
    )
    quota: float = setting(
        50_000.0,
        "Limit on all clips; above it, the least severe are deleted, unless kept or manual.",
        unit="MB",
        limits=(0, 1e9),
    )
    free_space_floor: float = setting(
        2048.0,
        "Minimum free disk space, maintained by deleting clips or else by writing none.",
        unit="MB",
        limits=(0, 1e7),
    )

    def __post_init__(self) -> None:
        self.parse_rate_limits()

    def parse_rate_limits(self) -> dict[str, float]:
        """Parse `rate_limits` into rates in Hz, by topic."""
        rates_hz = {}
        for entry in filter(None, map(str.strip, self.rate_limits.split(","))):
            if not ((match := _RATE_LIMIT.fullmatch(entry)) and float(match[2])):
                raise InputError(f"rate_limits entry {entry!r} must be TOPIC=HERTZ, above 0")
            rates_hz[match[1]] = float(match[2])
        return rates_hz

    @staticmethod
    def require_recorded(limited: Collection[str], recorded: Collection[str]) -> None:
        """Reject a rate limit on an unrecorded topic, since a typo would silently fill the disk."""
        for topic in limited:
            if topic not in recorded and topic.removesuffix("/compressed") not in recorded:
                names = ", ".join(sorted(recorded))
                raise InputError(f"rate_limits names {topic}, but the topics are {names}")
