"""The settings of a model: chosen before training, stored with the weights, and read back by inference."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

type Task = Literal["lesions", "vessels"]


def get_task(modality: str) -> Task:
    """Photos are segmented for vessels, and volumes for lesions."""
    return "vessels" if modality == "photo" else "lesions"


@dataclass(frozen=True, kw_only=True)
class Channel:
    """One input image of a case, and its normalisation.

    Attributes:
        modality: ``ct``, ``mr``, ``slices`` or ``photo``.
        window: The range of HU that the network sees, or None to standardise each image.
        flatten_shading: Whether low-frequency illumination is then attenuated.
    """

    modality: str
    window: list[float] | None
    flatten_shading: bool = False

    @property
    def component_count(self) -> int:
        """Values per voxel: three for a photo's red, green and blue."""
        return 3 if self.modality == "photo" else 1


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One network, its grid, and how it is trained.

    Attributes:
        axes: Where the slice, row and column axes of the grid point: ``SPL`` is axial.
        spacing: The grid's step along those axes, in millimetres, or in source pixels where there are none.
        spatial_dims: 2 for a network on slices, 3 for one on volumes.
        planar_levels: How many of a 3D network's finest levels work within slices, since those are thick.
        context: The number of neighbouring slices on each side that are further input channels.
        all_planes: Whether the network takes slices across all three axes, and its three predictions are averaged.
        patch_size: The rows and columns of a training patch, after its slices in 3D.
        tile_size: The side of the largest sliding window.
        foreground_share: The fraction of patches that lie on a label.
        dice_weight: The weight of the Dice loss beside cross-entropy.
        deep_supervision: Whether the coarser outputs are trained too, in a network that has them.
        prior_shift: In a cascade, the largest random translation of the first stage's probabilities in training, in mm.
    """

    axes: str
    spacing: list[float]
    spatial_dims: int = 2
    planar_levels: int = 0
    context: int
    all_planes: bool = False
    architecture: str
    width: int
    network_options: dict[str, Any] = field(default_factory=dict)
    patch_size: list[int]
    tile_size: int
    batch_size: int
    learning_rate: float
    foreground_share: float
    dice_weight: float
    deep_supervision: bool
    prior_shift: float = 0.0

    @property
    def default_threshold(self) -> float:
        """Unless validation finds a better one. Planes miss different parts, but no plane alone can reach 0.35."""
        return 0.35 if self.all_planes else 0.5

    @property
    def size_multiples(self) -> list[int]:
        """For each spatial axis, the number that must divide the size of the network's input."""
        from networks.registry import get_network_class  # Imports torch.

        return get_network_class(self.architecture).get_size_multiples(self.spatial_dims, self.planar_levels)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything between a scan and its mask. ``docs/training.md`` gives the rules that choose it.

    Attributes:
        task: Selects the bundle and the planner's constants.
        labels: The names of labels 1, 2, ...
        label_values: The value that each label has in the user's masks.
        channels: The input images of a case. The first defines the reference grid.
        stages: The networks, in the order in which they run. The last predicts the mask. In a cascade, the first
            proposes the regions that the last segments, and its probabilities are further input channels of the last.
    """

    task: Task
    labels: list[str]
    label_values: list[int]
    channels: list[Channel]
    stages: list[Stage]

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """The plan of one channel, from the flat form that files, exports and options use."""
        stage = dict(settings)
        channel = Channel(**{item.name: stage.pop(item.name) for item in fields(Channel) if item.name in stage})
        labels = {name: stage.pop(name) for name in ("labels", "label_values")}
        coarse = stage.pop("coarse_stage", None)
        stages = [Stage(**values) for values in (coarse, stage) if values]
        return cls(task=get_task(channel.modality), **labels, channels=[channel], stages=stages)

    def to_settings(self) -> dict[str, Any]:
        """The inverse of ``from_settings``."""
        (channel,) = self.channels
        labels = {"labels": self.labels, "label_values": self.label_values}
        coarse = self.coarse_stage and asdict(self.coarse_stage)
        return {**labels, **asdict(channel), **asdict(self.stage), "coarse_stage": coarse}

    def replace_settings(self, **changes: Any) -> Self:
        return self.from_settings(self.to_settings() | changes)

    @property
    def channel(self) -> Channel:
        """The reference channel."""
        return self.channels[0]

    @property
    def modality(self) -> str:
        return self.channel.modality

    @property
    def stage(self) -> Stage:
        """The final stage."""
        return self.stages[-1]

    @property
    def coarse_stage(self) -> Stage | None:
        """The first stage of a cascade."""
        return self.stages[0] if len(self.stages) > 1 else None

    @property
    def proposal_settings(self) -> dict[str, Any] | None:
        """The arguments of a cascade's ``RegionProposer``."""
        if not (coarse := self.coarse_stage):
            return None
        zoom = [fine_step / step for fine_step, step in zip(self.stage.spacing, coarse.spacing, strict=True)]
        sizes = {"patch_size": coarse.patch_size, "tile_size": coarse.tile_size, "multiples": coarse.size_multiples}
        return {"zoom": zoom, **sizes}

    @property
    def label_names(self) -> dict[int, str]:
        return dict(enumerate(self.labels, 1))

    @property
    def in_channels(self) -> int:
        return self.network_arguments["in_channels"]

    @property
    def out_channels(self) -> int:
        """One label takes one output under a sigmoid, as in the papers. Several take a softmax with background."""
        return 1 if len(self.labels) == 1 else len(self.labels) + 1

    @property
    def mirror_axes(self) -> list[int]:
        """The axes of a volume that training may mirror. Labels may differ by side, and a cascade learns anatomy."""
        return sorted({0, self.stage.axes.index("L")}) if len(self.labels) == 1 and not self.coarse_stage else []

    @property
    def warp_probability(self) -> float:
        """The fraction of patches that are rotated and zoomed. A cascade needs many only in a long run."""
        if not self.coarse_stage:
            return 0.6
        return 0.8 if self.stage.prior_shift else 0.3

    @property
    def network_arguments(self) -> dict[str, Any]:
        """The arguments of ``networks.get_network`` for the final stage."""
        return self.get_network_arguments(self.stage)

    def get_network_arguments(self, stage: Stage) -> dict[str, Any]:
        from networks.registry import supports_deep_supervision  # Imports torch.

        components = sum(channel.component_count for channel in self.channels)
        components += 0 if stage is self.stages[0] else len(self.labels)
        arguments = {"in_channels": components * (2 * stage.context + 1), "out_channels": self.out_channels}
        arguments |= {"width": stage.width, "spatial_dims": stage.spatial_dims}
        if stage.planar_levels:
            arguments["planar_levels"] = stage.planar_levels
        if stage.deep_supervision and supports_deep_supervision(stage.architecture):
            arguments["deep_supervision"] = True
        return {"name": stage.architecture, **arguments, **stage.network_options}
