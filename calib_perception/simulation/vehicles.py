"""Random car, truck and ego vehicle shapes."""

from numpy.random import Generator

from calib_perception.simulation.shapes import CYLINDER_Y, ROUNDED_BOX, Primitive, Shape, Vector3

_LABEL_MARGIN_M = 0.11, 0.08, 0.04
"""A label's size minus the body's, as measured on the KITTI training drives."""


def make_car(rng: Generator) -> Shape:
    """Create a hatchback, sedan, station wagon, SUV, van or pickup."""
    uniform, body_style = rng.uniform, rng.random()
    if body_style < 0.88:
        length = min(max(rng.normal(3.87, 0.42), 2.5), 5.1)
        is_tall = rng.random() < 0.22
        height = uniform(1.55, 1.85) if is_tall else rng.normal(1.48, 0.06)
        width = 1.62 + 0.13 * (length - 3.87) + 0.2 * (height - 1.52) + rng.normal(0, 0.07)
        is_sedan = not is_tall and length > uniform(3.6, 5.2)
        trunk_length = length * (uniform(0.08, 0.15) if is_sedan else uniform(0, 0.03))
        hood_length = length * uniform(0.14, 0.27)
        rear_slope = uniform(1.0, 1.9) if is_sedan else uniform(0.3, 1)
    else:
        length, height = uniform(4.2, 5.5), uniform(1.6, 2.2)
        width = 1.86 + 0.14 * (length - 4.8) + rng.normal(0, 0.07)
        trunk_length = length * (uniform(0.28, 0.36) if body_style > 0.98 else 0.01)
        hood_length, rear_slope = length * uniform(0.1, 0.25), uniform(0.1, 0.6)
    size = length - _LABEL_MARGIN_M[0], width - _LABEL_MARGIN_M[1], height - _LABEL_MARGIN_M[2]
    parts = _make_car_body(rng, size, hood_length, trunk_length, rear_slope)
    return Shape(parts, (length, width, height), "car")


def _make_car_body(
    rng: Generator, body_size: Vector3, hood_length: float, trunk_length: float, rear_slope: float
) -> list[Primitive]:
    uniform, (length, width, height) = rng.uniform, body_size
    sill_z, beltline_z = uniform(0.16, 0.34), min(height * uniform(0.58, 0.7), 1.25)
    nose_z, glass_height = beltline_z - uniform(0.15, 0.35), height - beltline_z - 0.1
    rounding = uniform(0.88, 0.99), uniform(0.5, 0.8), uniform(0.1, 0.3)
    dropout = uniform(0, 0.3) ** 2 * 3  # the fraction of rays that the paint does not return
    taper = hood_length * uniform(0.4, 1), uniform(0.02, 0.2), uniform(0.02, 0.08)
    cabin_length, cabin_x = length - hood_length - trunk_length, (trunk_length - hood_length) / 2
    front_taper = min(glass_height * uniform(1.2, 2.1), 0.36 * cabin_length)
    rear_taper = min(glass_height * rear_slope, 0.3 * cabin_length)
    side_taper, roof_x = glass_height * uniform(0.2, 0.42), cabin_x + (rear_taper - front_taper) / 2

    centre: Vector3 = 0, 0, (sill_z + nose_z) / 2
    size = length, width, nose_z - sill_z
    lower_body = Primitive(
        centre, size, rounding, transparency=dropout / 2, roughness=uniform(0, 0.04)
    )
    centre, size = (-0.02, 0, (nose_z + beltline_z) / 2), (length - 0.1, width, beltline_z - nose_z)
    upper_body = Primitive(centre, size, rounding, taper, 0.0, dropout, roughness=uniform(0, 0.03))
    windows = Primitive(
        centre=(cabin_x, 0, beltline_z + glass_height / 2),
        size=(cabin_length, width - 0.1, glass_height),
        rounding=(0.9, 0.6, 0.1),
        taper=(front_taper, rear_taper, side_taper),
        transparency=uniform(0.3, 0.95),
        roughness=uniform(0, 0.1),
    )
    centre = roof_x, 0, height - 0.06
    size = cabin_length - front_taper - rear_taper + 0.1, width - 0.1 - 2 * side_taper, 0.12
    roof = Primitive(centre, size, (0.85, 0.6, 0.3), (0.3, 0.15, 0.08), transparency=dropout)
    centre = roof_x + uniform(-0.1, 0.25), 0, beltline_z + 0.4 * glass_height
    size = 0.2, width - 0.2, 0.8 * glass_height
    b_pillars = Primitive(centre, size, taper=(0, 0, side_taper), transparency=uniform(0.3, 0.8))
    c_pillars = Primitive(
        (cabin_x - cabin_length / 2 + rear_taper / 2 + 0.2, 0, beltline_z + 0.45 * glass_height),
        size=(0.3, width - 0.2, 0.9 * glass_height),
        taper=(0, 0.1, side_taper),
        pitch=rear_taper / glass_height / 2,
        transparency=uniform(0.2, 0.8),
    )
    parts = [lower_body, upper_body, windows, roof, b_pillars, c_pillars]
    wheel_diameter, axle_x = uniform(0.55, 0.7), uniform(0.29, 0.33) * length
    for side in (-1, 1):
        centre = length / 2 - hood_length - 0.45, side * (width / 2 + 0.04), beltline_z + 0.05
        parts.append(Primitive(centre, (0.12, 0.2, 0.13), ROUNDED_BOX, transparency=0.2))  # mirror
        y, size = side * (width / 2 - 0.12), (wheel_diameter, 0.22, wheel_diameter)
        parts += [
            Primitive((x, y, wheel_diameter / 2), size, CYLINDER_Y) for x in (-axle_x, axle_x)
        ]
    return parts


def make_ego_vehicle(rng: Generator, lidar_height: float) -> Shape:
    """Create the ego vehicle's body and roof-rack sensors, with the lidar above the origin."""
    uniform, roof_z = rng.uniform, lidar_height - rng.uniform(0.15, 0.6)
    size = length, width, height = uniform(3.8, 5.2), uniform(1.7, 2), max(roof_z, 1.35)
    parts = _make_car_body(rng, size, length * uniform(0.12, 0.27), length * uniform(0, 0.15), 0.6)
    for _ in range(rng.integers(5)):
        sensor_size = uniform(0.1, 0.4), uniform(0.1, 0.4), uniform(0.1, 0.7)
        x, y = rng.choice([-1, 1], 2) * uniform([0.3, 0.3], [1.2, width / 2])
        parts.append(Primitive((x, y, height + sensor_size[2] / 2), sensor_size))
    # A lidar below roof height is mounted on the front bumper.
    x, y = (uniform(-0.8, 0.5), uniform(-0.3, 0.3)) if roof_z > 1.35 else (length / 2 + 0.1, 0)
    parts = [p._replace(centre=(p.centre[0] - x, p.centre[1] - y, p.centre[2])) for p in parts]
    return Shape(parts, (2 * length, width, height))


def make_truck(rng: Generator) -> Shape:
    """Create a box truck."""
    size = length, width, height = rng.uniform(6.5, 12), rng.uniform(2.2, 2.6), rng.uniform(2.7, 4)
    floor_z, cab_length = rng.uniform(0.35, 1.1), rng.uniform(1.6, 2.3)
    cargo_length, cab_size = length - cab_length, (cab_length - 0.1, width - 0.1, 2.2)
    cargo_centre = -cab_length / 2, 0, (floor_z + height) / 2
    parts = [
        Primitive(cargo_centre, (cargo_length, width, height - floor_z)),
        Primitive((cargo_length / 2, 0, 1.5), cab_size, taper=(0.3, 0, 0.05)),
        Primitive((0, 0, 0.7), (length - 0.5, width - 0.6, 0.6), transparency=0.3, roughness=0.2),
    ]
    centres = [(x * length, y * (width - 0.3), 0.45) for x in (-0.28, 0.36) for y in (-0.5, 0.5)]
    wheels = [Primitive(centre, (0.9, 0.3, 0.9), CYLINDER_Y) for centre in centres]
    return Shape(parts + wheels, size, "truck")
