"""The tower's and the processors' settings. An absent value is the default of its class in transformers."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Activation, Rope, TowerConfig
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.processor_settings import CLIP_MEAN, CLIP_STD, ColourSettings
from foveal.families.qwen_tower.inputs import Sizing, VideoSizing
from foveal.families.rope_settings import AxialRope, plain_frequencies
from foveal.manifest import Count

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

NORM_EPS = 1e-6
DEPTH_NAMES = AliasChoices("depth", "num_hidden_layers")


class TowerSettings(CheckpointSettings, ABC):
    rms_norms: ClassVar[bool] = False
    patch_bias: ClassVar[bool] = False
    head_norms: ClassVar[tuple[str, str] | None] = None  # the names of the query's and the key's
    mlp_names: ClassVar[tuple[str, ...]]  # in, then out; a gated MLP has its gate before them
    merger_names: ClassVar[tuple[str, str, str]] = ("ln_q", "mlp.0", "mlp.2")

    depth: Count = Field(32, validation_alias=DEPTH_NAMES)
    num_heads: PositiveInt = Field(16, validation_alias=AliasChoices("num_heads", "num_attention_heads"))
    hidden_act: Activation
    in_channels: Literal[3] = Field(3, validation_alias=AliasChoices("in_channels", "in_chans"))
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    rope_parameters: AxialRope | None = None

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int, int]:
        """The widths of the blocks, of their MLPs and of the output."""

    @property
    def block_biases(self) -> bool:
        return True

    @property
    def window(self) -> int | None:
        """The side of an attention window, in visual tokens; None if no block has windows."""
        return None

    def has_windows(self, block: int) -> bool:
        return False

    @model_validator(mode="after")
    def _runnable(self) -> "TowerSettings":
        if self.widths[0] % (4 * self.num_heads):
            raise ValueError(
                f"a width of {self.widths[0]} must give each head a size that is a multiple of 4"
            )
        return self

    def blocks(self) -> TowerConfig:
        return TowerConfig(
            width=self.widths[0],
            mlp_width=self.widths[1],
            layers=self.depth,
            heads=self.num_heads,
            activation=self.hidden_act,
            norm_eps=NORM_EPS,
            gated=len(self.mlp_names) == 3,
        )

    def rope(self) -> Rope:
        """Half of a head's pairs rotate with the row, and half with the column."""
        theta = (self.rope_parameters or AxialRope()).rope_theta
        half = plain_frequencies(theta, self.widths[0] // self.num_heads // 2).tolist()
        return Rope(frequencies=(*half, *half), axes=(0,) * len(half) + (1,) * len(half))


class WindowedTowerSettings(TowerSettings):
    """Qwen2.5-VL's tower."""

    rms_norms = True
    mlp_names = ("gate_proj", "up_proj", "down_proj")

    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    out_hidden_size: PositiveInt = 3584
    hidden_act: Activation = "silu"
    window_size: PositiveInt = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: PositiveFloat = 4

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.hidden_size, self.intermediate_size, self.out_hidden_size

    @property
    def window(self) -> int | None:
        side = max(1, self.window_size // self.spatial_merge_size // self.patch_size)
        return side if any(map(self.has_windows, range(self.depth))) else None

    def has_windows(self, block: int) -> bool:
        return block not in self.fullatt_block_indexes


class Areas(CheckpointSettings):
    """Despite their names, these count pixels."""

    shortest_edge: PositiveInt = Field(validation_alias=AliasChoices("shortest_edge", "min_pixels"))
    longest_edge: PositiveInt = Field(validation_alias=AliasChoices("longest_edge", "max_pixels"))


class ImageSettings(ColourSettings):
    size: Areas | None = Areas(shortest_edge=56 * 56, longest_edge=28 * 28 * 1280)
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    do_resize: Literal[True] = True
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = CLIP_STD
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2

    def sizing(self) -> Sizing:
        size = self.size or type(self).model_fields["size"].default
        least, most = self.min_pixels or size.shortest_edge, self.max_pixels or size.longest_edge
        return Sizing(min_pixels=least, max_pixels=most, **self.colours().model_dump())


class VideoSettings(ImageSettings):
    size: Areas | None = Areas(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)
    fps: PositiveFloat | None = None
    num_frames: None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    cap_pixels_per_frame: bool | None = None
    max_video_tokens: PositiveInt = 128_000

    def sizing(self) -> VideoSizing:
        return VideoSizing(
            **super().sizing().model_dump(),
            fps=self.fps or 2,  # transformers keeps every frame unless asked, and the authors sample at 2
            min_frames=self.min_frames,
            max_frames=self.max_frames,
            token_cap=self.max_video_tokens if self.cap_pixels_per_frame else None,
        )


def input_fields(
    checkpoint: "Checkpoint",
    tower: TowerSettings,
    video: type[VideoSettings] | None = VideoSettings,
    image: type[ImageSettings] = ImageSettings,
) -> dict[str, Any]:
    """The fields of `PatchInputs`. `video` is None for a model that takes only pictures."""
    ours = (tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size)
    fields: dict[str, Any] = dict(zip(("patch", "merge", "frames"), ours, strict=True), window=tower.window)
    kinds: dict[Literal["image", "video"], type[ImageSettings]] = {"image": image}
    if video:
        kinds["video"] = video
    for medium, kind in kinds.items():
        processor = checkpoint.parse(kind, checkpoint.processor(medium), f"the {medium} processor's config")
        theirs = (processor.patch_size, processor.merge_size, processor.temporal_patch_size)
        if theirs != ours:
            raise ModelError(
                f"Cannot compile {checkpoint.name}: patch_size, merge_size and temporal_patch_size are "
                f"{theirs} for its {medium} processor, but {ours} for its vision encoder."
            )
        fields[medium] = processor.sizing()
    if video is None:
        return fields
    own = checkpoint.own_processor("video")
    stated = any(own.get(name) is not None for name in ("size", "max_pixels", "cap_pixels_per_frame"))
    fields["video"] = fields["video"].model_copy(update={"limit_is_stated": stated})
    return fields
