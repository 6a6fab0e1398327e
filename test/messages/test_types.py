"""Type definitions and hashes, checked against those that rosidl generates."""

import json
from pathlib import Path

import pytest
from factories import ROOT

from calib_perception.errors import InputError
from calib_perception.messages.cdr import describe_type

UPSTREAM_HASHES = {
    "vision_msgs/msg/Detection2DArray": "214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968",
    "vision_msgs/msg/Detection3DArray": "793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018",
    "vision_msgs/msg/LabelInfo": "3d37df4015cdf660cc851c51897f2acd957e1ca6205ba0a99aebffb9406b0783",
    "vision_msgs/msg/VisionInfo": "95d3116a17484ad91c9a2686e1d54890bbfc3ff6c6a2de137738c4950d45d284",
    "tf2_msgs/msg/TFMessage": "e369d0f05a23ae52508854b66f6aa0437f3449d652e8cbf22d5abe85d020f087",
    "autoware_perception_msgs/msg/DetectedObjects": "2facd6b15786cbd1f720cdd23d22e6d60d2e7e83b8dff8fd401330e24edb187b",
}  # fmt: skip
STORED_HASHES = {
    "calib_perception/msg/ObjectArray": "8cd6a53714f6ad7539cf5324c810be28fbfa8ef14f530d0cfde8bc6b02f6f2c0",
    "calib_perception/msg/CornerCase": "68a8a9ef6ecdcffdf0c7fc358a4e26ed9be7737ae72d1b581e000e3e52718d78",
    "calib_perception/msg/GroundTruthInfo": "5eaf2c247391fe6dce790317cdeead0d4cc0f2f640b3b3bcf395b20f3830b981",
    "calib_perception/msg/MaskArray": "48cb8f039f91013ab2433264bf2bfe6107b60c27d743efa77214bec3cbcc4b65",
}  # fmt: skip
"""Recorded bags contain these types, so a change to any of them needs a migration."""


def read_generated_hash(type_name):
    from ament_index_python import get_package_share_directory

    package, _, relative_path = type_name.partition("/")
    pytest.importorskip(f"{package}.msg")
    description = Path(get_package_share_directory(package), f"{relative_path}.json")
    if not description.exists():
        pytest.skip("this ROS has no type hashes")
    hashes = json.loads(description.read_text())["type_hashes"]
    return next(entry["hash_string"] for entry in hashes if entry["type_name"] == type_name)


@pytest.mark.parametrize(("type_name", "digest"), (UPSTREAM_HASHES | STORED_HASHES).items())
def test_type_hashes_are_pinned(ros_environment, type_name, digest):
    assert describe_type(type_name)[1] == f"RIHS01_{digest}"
    assert describe_type(type_name, describe_type(type_name)[0])[1] == f"RIHS01_{digest}"
    assert read_generated_hash(type_name) == f"RIHS01_{digest}"


def test_every_msg_file_is_part_of_a_pinned_type():
    pinned = "".join(name + describe_type(name)[0] for name in STORED_HASHES)
    assert all(f"/{path.stem}" in pinned for path in (ROOT / "msg").glob("*.msg"))


def test_unknown_types_are_loaded_from_the_sourced_workspace(tmp_path, monkeypatch):
    directory = tmp_path / "share/wheels/msg"
    directory.mkdir(parents=True)
    (directory / "Ticks.msg").write_text("std_msgs/Header header\nTick[4] ticks\nfloat32[] speeds")
    (directory / "Tick.msg").write_text("int32 count")
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path))
    assert "MSG: wheels/Tick\nint32 count" in describe_type("wheels/msg/Ticks")[0]
    with pytest.raises(InputError, match="no definition of wheels/msg/Slip"):
        describe_type("wheels/msg/Slip")
