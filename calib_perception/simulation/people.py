"""Random pedestrian, cyclist and bicycle shapes, with articulated limbs."""

import math

from numpy.random import Generator

from calib_perception.simulation.shapes import (
    CYLINDER_Y,
    ELLIPSOID,
    ROUNDED_BOX,
    Primitive,
    Shape,
    Vector3,
    make_capsule,
)


def make_pedestrian(rng: Generator) -> Shape:
    """Create a walking or standing adult or child, optionally with a coat or a bag."""
    uniform = rng.uniform
    height = rng.normal(1.75, 0.09) if rng.random() < 0.95 else uniform(1.15, 1.6)
    scale, girth = height / 1.75, uniform(0.95, 1.5)
    stride = uniform(0.25, 0.48) if rng.random() < 0.75 else 0.0
    phase, hip_y, hip_z = uniform(0, 2 * math.pi), uniform(0.08, 0.14) * scale, 0.92 * scale
    parts, neck = _make_upper_body(rng, (0.0, 0.0, hip_z), rng.normal(0.04, 0.06), scale, girth)
    for side in (-1, 1):
        swing = side * stride * math.sin(phase)
        flexion = 2 * stride * max(0.0, side * math.cos(phase)) + 0.05
        hip = 0.0, side * hip_y, hip_z
        knee = _locate_joint(hip, swing + flexion / 3, 0.45 * scale)
        foot = _locate_joint(knee, swing - 2 * flexion / 3, 0.45 * scale)
        shoulder = neck[0], side * (0.17 + 0.06 * girth) * scale, neck[2]
        elbow = _locate_joint(shoulder, -0.7 * swing + rng.normal(0, 0.1), 0.3 * scale)
        hand = _locate_joint(elbow, -0.7 * swing + rng.exponential(0.5), 0.32 * scale)
        limbs = (hip, knee, 0.18), (knee, foot, 0.13), (shoulder, elbow, 0.11), (elbow, hand, 0.09)
        parts += [make_capsule(start, end, width * scale * girth) for start, end, width in limbs]
    if rng.random() < 0.2:
        coat_size = 0.3 * scale * girth, 0.4 * scale * girth, uniform(0.3, 0.8) * scale
        parts.append(Primitive((0, 0, 0.8 * scale), coat_size, (1, 1, 0.2), roughness=0.01))
    if rng.random() < 0.3:
        bag = rng.normal(0, 0.08), math.copysign(0.3, uniform(-1, 1)), uniform(0.45, 1.1) * scale
        parts.append(Primitive(bag, (uniform(0.2, 0.45), 0.14, uniform(0.2, 0.4)), ROUNDED_BOX))
    # A label's size is constant along its track, so the box encloses the longest stride.
    length = scale * (0.6 + 0.9 * stride) + rng.normal(0, 0.08)
    width = scale * (0.38 + 0.2 * girth + (0.05 if stride else 0.0)) + rng.normal(0, 0.06)
    return Shape(parts, (max(length, 0.3), max(width, 0.3), height), "pedestrian")


def make_cyclist(rng: Generator) -> Shape:
    """Create a bicycle with its rider."""
    bike = make_bicycle(rng)
    length, girth, phase = bike.size[0], rng.uniform(0.95, 1.45), rng.uniform(0, 2 * math.pi)
    saddle = rng.uniform(-0.54, -0.3), 0.0, rng.uniform(0.88, 1.06)
    parts, neck = _make_upper_body(rng, saddle, rng.uniform(0.05, 0.7), 1.0, girth)
    for side in (-1, 1):
        hip, shoulder = (saddle[0], side * 0.13, saddle[2]), (neck[0], side * 0.23, neck[2])
        foot = -0.17 + side * 0.17 * math.cos(phase), hip[1], 0.33 + side * 0.17 * math.sin(phase)
        knee = 0.3 * foot[2] - 0.15, hip[1], (hip[2] + foot[2]) / 2 + 0.1
        parts += [make_capsule(hip, knee, 0.17 * girth), make_capsule(knee, foot, 0.12 * girth)]
        parts.append(make_capsule(shoulder, (0.16 * length, shoulder[1], 1.03), 0.1 * girth))
    size = length, rng.normal(0.6, 0.07), neck[2] + 0.33
    return Shape(bike.primitives + parts, size, "cyclist")


def make_bicycle(rng: Generator) -> Shape:
    """Create a bicycle without a rider."""
    length, transparency = rng.uniform(1.55, 1.95), rng.uniform(0.45, 0.85)
    axle_x, handlebar = length / 2 - 0.34, (0.16 * length, 0, 1.03)
    parts = [
        Primitive((-axle_x, 0, 0.34), (0.68, 0.07, 0.68), CYLINDER_Y, transparency=transparency),
        Primitive((axle_x, 0, 0.34), (0.68, 0.07, 0.68), CYLINDER_Y, transparency=transparency),
        Primitive((0, 0, 0.6), (0.7, 0.07, 0.55), transparency=transparency),
        make_capsule((axle_x, 0, 0.34), handlebar, 0.08, transparency=0.2),
        make_capsule((-0.17, 0, 0.3), (-0.38, 0, 0.95), 0.08, transparency=0.2),
        Primitive(handlebar, (0.1, 0.56, 0.08), transparency=0.3),
    ]
    if rng.random() < 0.5:
        luggage_size = rng.uniform(0.25, 0.45), rng.uniform(0.12, 0.45), rng.uniform(0.08, 0.35)
        centre = axle_x if rng.random() < 0.25 else -axle_x, 0, rng.uniform(0.6, 0.85)
        parts.append(Primitive(centre, luggage_size, ROUNDED_BOX, transparency=0.2))
    return Shape(parts, (length, 0.56, 1.1))


def _make_upper_body(
    rng: Generator, pelvis: Vector3, pitch: float, scale: float, girth: float
) -> tuple[list[Primitive], Vector3]:
    """Return the torso, head and optional backpack, and the midpoint of the shoulders."""
    chest, (x, y, z), neck, head = (
        _locate_joint(pelvis, math.pi - pitch, length * scale) for length in (0.26, 0.3, 0.5, 0.7)
    )
    torso_size = 0.25 * scale * girth, (0.25 + 0.14 * girth) * scale, 0.68 * scale
    head_size = 0.22 * scale, 0.19 * scale, 0.27 * scale
    parts = [
        Primitive(chest, torso_size, (0.92, 0.92, 0.6), pitch=pitch, roughness=0.01),
        Primitive(head, head_size, ELLIPSOID, transparency=rng.uniform(0, 0.3)),
    ]
    if rng.random() < 0.2:
        backpack_size = rng.uniform(0.14, 0.26), 0.32, rng.uniform(0.3, 0.5)
        parts.append(Primitive((x - 0.2, y, z), backpack_size, ROUNDED_BOX, pitch=pitch))
    return parts, neck


def _locate_joint(start: Vector3, angle: float, length: float) -> Vector3:
    """Return the end of a segment from `start`, rotated forward from -z by `angle` radians."""
    return start[0] + length * math.sin(angle), start[1], start[2] - length * math.cos(angle)
