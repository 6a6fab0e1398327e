"""Settings of the corner-case monitor."""

from dataclasses import dataclass

from calib_perception.settings.declaration import setting


@dataclass(frozen=True)
class CriterionSettings:
    """Settings of one per-object corner-case criterion."""

    enabled: bool = setting(True, "Enable this criterion.")
    threshold: float = setting(0.5, "Minimum criterion score for a flag.", limits=(0, 100))
    weight: float = setting(0.0, "Expected error count per unit of evidence.", limits=(0, 1000))
    max_range: float = setting(500.0, "Maximum range of an object.", unit="m", limits=(0, 500))
    cooldown: float = setting(0.0, "Minimum time between its flags.", unit="s", limits=(0, 86400))


@dataclass(frozen=True)
class PointLossSettings:
    """Settings of the lidar point loss check."""

    enabled: bool = setting(True, "Flag a sudden loss of returns.")
    threshold: float = setting(
        0.7, "Minimum fraction of a sector's returns lost.", limits=(0.05, 1)
    )
    overall: float = setting(0.45, "Minimum fraction lost in the whole scan.", limits=(0.05, 1))


@dataclass(frozen=True)
class DarkImageSettings:
    """Settings of the dark image check."""

    enabled: bool = setting(True, "Flag an image that becomes dark.")
    threshold: float = setting(0.03, "Mean brightness below which an image is dark.", limits=(0, 1))


@dataclass(frozen=True)
class FrozenImageSettings:
    """Settings of the frozen image check."""

    enabled: bool = setting(True, "Flag a camera that repeats an image.")
    threshold: int = setting(4, "Minimum number of consecutive repeats.", limits=(1, 1000))


@dataclass(frozen=True)
class MonitorSettings:
    """Settings of the monitor: its recording budget, criteria and sensor fault checks."""

    sensors: tuple[str, ...] = setting(
        ("lidar",), "Sensors whose `objects` are monitored. Set by launch and `replay`.", live=False
    )
    budget: float = setting(
        0.05, "Maximum fraction of the drive time in clips; 1 for no limit.", limits=(0, 1)
    )
    min_severity: float = setting(
        0.0, "Minimum running severity at which criteria flag. Set by `tune`.", limits=(0, 1)
    )
    pairing_tolerance: float = setting(
        0.06, "Maximum time offset of a paired scan and image.", unit="s", limits=(0, 0.5)
    )
    entropy: CriterionSettings = CriterionSettings(threshold=0.95, weight=0.4)
    class_spread: CriterionSettings = CriterionSettings(threshold=0.15, weight=0.25)
    box_spread: CriterionSettings = CriterionSettings(threshold=0.12, weight=0.25)
    mask_uncertainty: CriterionSettings = CriterionSettings(threshold=0.2, weight=0.25)
    crowding: CriterionSettings = CriterionSettings(threshold=0.5, weight=0.35)
    appeared: CriterionSettings = CriterionSettings(threshold=0.7, weight=0.25)
    vanished: CriterionSettings = CriterionSettings(threshold=0.7, weight=0.25)
    disagreement: CriterionSettings = CriterionSettings(threshold=0.6, weight=0.25, max_range=40.0)
    point_loss: PointLossSettings = PointLossSettings()
    dark_image: DarkImageSettings = DarkImageSettings()
    frozen_image: FrozenImageSettings = FrozenImageSettings()

    @property
    def criteria(self) -> dict[str, CriterionSettings]:
        """The per-object criteria, by name."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, CriterionSettings)
        }
