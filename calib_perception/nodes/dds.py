"""Selection of a DDS profile whose buffers hold a whole point cloud."""

from collections.abc import Mapping
from pathlib import Path

from calib_perception.utils.resources import get_share_path

FAST_DDS_2_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
FAST_DDS_3_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_CYCLONE_PROFILE_VARIABLE = "CYCLONEDDS_URI"
REMOTE_DISCOVERY_VARIABLES = (
    "ROS_DISCOVERY_SERVER",
    "ROS_STATIC_PEERS",
    "ROS2_EASY_MODE",
    "FASTDDS_ENVIRONMENT_FILE",
)
"""Each can name a peer on another host, whatever the discovery range."""
_FAST_DDS_TRANSPORT_VARIABLES = "FASTDDS_BUILTIN_TRANSPORTS", "ROS2_EASY_MODE"
_FAST_DDS_FILES = "DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml"
"""Fast DDS loads these from the working directory."""


def get_middleware(environment: Mapping[str, str]) -> str:
    """Return the name of the RMW implementation."""
    return environment.get("RMW_IMPLEMENTATION") or "rmw_fastrtps_cpp"


def get_fast_dds_variable(environment: Mapping[str, str]) -> str:
    """Return the profile variable of Fast DDS 2, up to Jazzy, or of Fast DDS 3, from Kilted on."""
    return FAST_DDS_2_VARIABLE if _get_distribution(environment) <= "jazzy" else FAST_DDS_3_VARIABLE


def get_discovery_range(environment: Mapping[str, str]) -> str:
    """Return SUBNET, LOCALHOST or OFF, from the variables that this distribution's rcl reads."""
    distribution = _get_distribution(environment)
    if distribution <= "jazzy" and environment.get("ROS_LOCALHOST_ONLY") == "1":
        return "LOCALHOST"
    value = environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE", "")
    if distribution == "humble" or value in ("", "SUBNET", "SYSTEM_DEFAULT"):
        return "SUBNET"
    return "OFF" if value == "OFF" else "LOCALHOST"  # as rcl reads any unknown value


def describe_user_configuration(environment: Mapping[str, str]) -> str | None:
    """Describe the user's transport configuration for the middleware, if there is one."""
    if "cyclone" in get_middleware(environment):
        return environment.get(_CYCLONE_PROFILE_VARIABLE) or None
    variables = FAST_DDS_2_VARIABLE, FAST_DDS_3_VARIABLE, *_FAST_DDS_TRANSPORT_VARIABLES
    sources = [f"{name}={environment[name]}" for name in variables if environment.get(name)]
    return ", ".join(sources + [name for name in _FAST_DDS_FILES if Path(name).exists()]) or None


def select_dds_profile(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that selects a bundled profile, unless it overrides the user's setup."""
    rmw_name = get_middleware(environment)
    if describe_user_configuration(environment):
        return {}
    if "cyclone" in rmw_name:
        return {_CYCLONE_PROFILE_VARIABLE: f"file://{get_share_path('config/cyclonedds.xml')}"}
    profiles = {"SUBNET": "config/fastdds.xml"}
    if not any(map(environment.get, REMOTE_DISCOVERY_VARIABLES)):  # loopback excludes those peers
        profiles["LOCALHOST"] = "config/fastdds_localhost.xml"
    if "fastrtps" in rmw_name and (profile := profiles.get(get_discovery_range(environment))):
        return {get_fast_dds_variable(environment): str(get_share_path(profile))}
    return {}


def _get_distribution(environment: Mapping[str, str]) -> str:
    """Return a name that sorts in release order, with rolling last. The pip wheels are Jazzy."""
    return environment.get("ROS_DISTRO") or "jazzy"
