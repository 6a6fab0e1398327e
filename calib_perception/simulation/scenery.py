"""Random shapes of roadside background objects, which a detector must not report."""

from numpy.random import Generator

from calib_perception.simulation.shapes import (
    CUBOID,
    CYLINDER_Z,
    ELLIPSOID,
    ROUNDED_BOX,
    Primitive,
    Shape,
)


def make_building(rng: Generator) -> Shape:
    """Create a cuboid building."""
    size = rng.uniform(8, 18), 8.0, rng.uniform(3, 12)
    return Shape([Primitive((0, 0, size[2] / 2), size, transparency=0.03, roughness=0.02)], size)


def make_pole(rng: Generator) -> Shape:
    """Create a bollard, a lamp post, or a post with a sign or a box."""
    diameter = rng.uniform(0.06, 0.3)
    height = rng.uniform(0.7, 2.4) if rng.random() < 0.5 else rng.uniform(2.4, 5)
    parts = [_make_post(diameter, height)]
    if rng.random() < 0.55:
        sign_size = rng.uniform(0.03, 0.3), rng.uniform(0.25, 0.8), rng.uniform(0.3, 1.0)
        parts.append(Primitive((0.05, 0, rng.uniform(0.6, max(min(height, 2.8), 0.7))), sign_size))
    return Shape(parts, (0.4, 0.8, height))


def make_tree(rng: Generator) -> Shape:
    """Create a trunk with a spherical crown."""
    diameter, clearance, width = rng.uniform(0.12, 0.7), rng.uniform(1.3, 3.5), rng.uniform(1, 4.5)
    crown_z = clearance + width / 2
    crown = Primitive((0, 0, crown_z), (width,) * 3, ELLIPSOID, transparency=0.4, roughness=0.4)
    trunk = _make_post(diameter, crown_z)._replace(pitch=rng.normal(0, 0.04))
    return Shape([trunk, crown], (width, width, clearance + width))


def make_bush(rng: Generator) -> Shape:
    """Create a cluster of foliage, between a pedestrian and a car in size."""
    uniform = rng.uniform
    length, width, height = 0.5 * 9 ** rng.random(), 0.5 * 4 ** rng.random(), uniform(0.5, 2.4)
    transparency, roughness, parts = uniform(0.05, 0.6), uniform(0.05, 0.3), []
    for _ in range(rng.integers(1, 6)):
        scale, top = uniform(0.4, 1), height * uniform(0.6, 1)
        centre = (1 - scale) * length * uniform(-0.5, 0.5), width * uniform(-0.2, 0.2), 0.45 * top
        size = scale * length, width * uniform(0.6, 1), 1.1 * top
        parts.append(
            Primitive(centre, size, ELLIPSOID, transparency=transparency, roughness=roughness)
        )
    return Shape(parts, (length, width, height))


def make_hedge(rng: Generator) -> Shape:
    """Create a rounded box of foliage."""
    size = rng.uniform(0.8, 8), rng.uniform(0.5, 2), rng.uniform(0.5, 2.2)
    rounding, roughness = (rng.uniform(0.3, 0.8), 0.6, 0.6), rng.uniform(0.06, 0.3)
    foliage = Primitive((0, 0, size[2] / 2), size, rounding, transparency=0.15, roughness=roughness)
    return Shape([foliage], size)


def make_fence(rng: Generator) -> Shape:
    """Create a wall, a railing or a crash barrier."""
    length, width, height = rng.uniform(1.5, 9), rng.uniform(0.05, 0.35), rng.uniform(0.6, 2)
    clearance = rng.uniform(0, 0.6) * height if rng.random() < 0.4 else 0.0
    centre, panel_size = (0, 0, (height + clearance) / 2), (length, width, height - clearance)
    panel = Primitive(centre, panel_size, transparency=max(0.0, rng.uniform(-0.5, 0.85)))
    post = _make_post(rng.uniform(0.08, 0.45), height + rng.uniform(0, 0.3))
    posts = [post._replace(centre=(x * length, 0, post.centre[2])) for x in (-0.5, 0, 0.5)]
    return Shape([panel, *posts], (length, width, height))


def make_wall_corner(rng: Generator) -> Shape:
    """Create two perpendicular walls, whose L shape resembles a car in BEV."""
    size = length, width, height = rng.uniform(2, 8), rng.uniform(1, 5), rng.uniform(0.8, 3.2)
    transparency, roughness = max(0.0, rng.uniform(-0.8, 0.7)), rng.uniform(0, 0.05)
    walls = [
        ((0, -width / 2, height / 2), (length, 0.15, height)),
        ((-length / 2, 0, height / 2), (0.15, width, height)),
    ]
    parts = [Primitive(*wall, transparency=transparency, roughness=roughness) for wall in walls]
    return Shape(parts, size)


def make_mound(rng: Generator) -> Shape:
    """Create a mound of earth or snow."""
    size = length, width, height = rng.uniform(3, 10), rng.uniform(2, 5), rng.uniform(0.3, 1.6)
    roughness = rng.uniform(0.02, 0.15)
    dome = Primitive((0, 0, 0), (length, width, 2 * height), ELLIPSOID, roughness=roughness)
    return Shape([dome], size)


def make_cabinet(rng: Generator) -> Shape:
    """Create a bin, a utility cabinet, a skip or a shed."""
    size = 0.4 * 9 ** rng.random(), 0.3 * 7 ** rng.random(), rng.uniform(0.6, 2.4)
    rounding = (CUBOID, CUBOID, CYLINDER_Z, ROUNDED_BOX)[rng.integers(4 if size[0] < 2 else 2)]
    return Shape([Primitive((0, 0, size[2] / 2), size, rounding, roughness=0.01)], size)


def _make_post(diameter: float, height: float) -> Primitive:
    return Primitive((0, 0, height / 2), (diameter, diameter, height), CYLINDER_Z)
