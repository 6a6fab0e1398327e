"""Class name normalization and `class_map` parsing."""

import pytest

from calib_perception.errors import InputError
from calib_perception.utils.class_names import ClassNameMap


def test_class_ids_are_normalized_and_mapped_once():
    class_map = ClassNameMap.parse(" 0=Car, Person = pedestrian,car=vehicle, ")
    assert class_map(["0", "PERSON", " Traffic  Light", ""]) == [
        "car",
        "pedestrian",
        "traffic light",
        "unknown",
    ]
    assert ClassNameMap.parse(str(class_map)) == class_map


@pytest.mark.parametrize("text", ["car", "0=", "0=car 1=van", "0=car, 0=van", "[0: car]"])
def test_malformed_class_map_is_rejected(text):
    with pytest.raises(InputError, match="class_map"):
        ClassNameMap.parse(text)
