"""Reads a checkpoint's `quantization_config`, and refuses what Foveal cannot read before any download."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from foveal.checkpoint.codes import BLOCK_SIZE
from foveal.errors import ModelError, explain

Method = Literal["AWQ", "GPTQ", "FP8", "compressed-tensors", "ModelOpt"]

WHAT_TO_USE = (
    "Use the unquantised checkpoint that it was made from, "
    "or an AWQ, GPTQ, FP8, NVFP4 or compressed-tensors version of that."
)
CONFIG_KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second
MODELOPT_CONFIG = "hf_quant_config.json"  # early ModelOpt checkpoints state their format only here

_GroupSize = Annotated[int, Field(ge=-1)]  # -1 or 0 for a whole row
_Bits = Literal[2, 4, 8]  # fields of other widths can cross from one word into the next
_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


@dataclass(frozen=True)
class Scheme:
    """How the config says that some of the layers are stored."""

    kind: Literal["int", "fp8", "nvfp4"]
    bits: int
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale, or 0 where it states none
    has_zeros: bool = False
    shuffled: bool = False  # a group's inputs are not neighbours
    targets: tuple[str, ...] = ("Linear",)

    @property
    def label(self) -> str:
        return f"int{self.bits}" if self.kind == "int" else self.kind.upper()

    @property
    def obstacle(self) -> str | None:
        """Why Foveal's products cannot take such codes as they are."""
        if self.kind != "int":
            return f"Foveal multiplies integers, and {self.label} is a floating-point format"
        if self.bits > 4:
            return "Foveal rotates 8-bit weights, which makes its products more accurate"
        if self.shuffled:
            return "desc_act scatters each group over its row"
        if self.block[1] % BLOCK_SIZE:
            return f"their groups are not multiples of {BLOCK_SIZE} weights"
        return None


@dataclass(frozen=True)
class Quantisation:
    """The tensors tell which layers are quantised. `ignored` and `targets` serve only for estimates."""

    method: Method
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()
    with_head: bool = True  # whether the head is quantised unless it is ignored
    # GPTQ's first format stores zero points less one. GPTQModel subtracts from the word, with borrows.
    zeros_lowered: Literal["no", "by field", "by word"] = "no"

    @property
    def label(self) -> str:
        kinds = " and ".join(sorted({each.label for each in self.schemes} - {self.method}))
        return f"{self.method} {kinds}".strip()


class _Stated(BaseModel):
    model_config = ConfigDict(defer_build=True)  # most checkpoints need none of these


class _Awq(_Stated):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    zero_point: Literal[True] = True
    version: Annotated[str, Field(pattern="(?i)^gemm$")] = "gemm"
    format: Annotated[str, Field(pattern="(?i)^gemm$")] = "gemm"  # transformers' later name for the version
    backend: Annotated[str, Field(pattern="(?i)^(auto|gemm|exllama|marlin|torch)")] | None = None
    modules_to_not_convert: tuple[str, ...] | None = None

    def read(self) -> Quantisation:
        scheme = Scheme("int", 4, (1, max(self.group_size, 0)), has_zeros=True)
        return Quantisation("AWQ", (scheme,), self.modules_to_not_convert or (), with_head=False)


class _GptqOverride(_Stated):
    bits: _Bits | None = None


class _Gptq(_Stated):
    bits: _Bits
    group_size: _GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    dynamic: dict[str, _GptqOverride] | None = None
    meta: dict[str, Any] | None = None
    # These add to the product, or change its input, at run time.
    adapter: None = None
    rotation: None = None

    def read(self) -> Quantisation:
        shuffled = self.desc_act and not self.static_groups and self.group_size > 0
        scheme = Scheme("int", self.bits, (1, max(self.group_size, 0)), not self.sym, shuffled)
        ignored = tuple(f"re:{each[2:]}" for each in self.dynamic or () if each.startswith("-:"))
        if (self.checkpoint_format or self.format) == "gptq_v2":
            return Quantisation("GPTQ", (scheme,), ignored, self.lm_head)
        by_word = "gptqmodel" in str((self.meta or {}).get("quantizer")).lower()
        return Quantisation("GPTQ", (scheme,), ignored, self.lm_head, "by word" if by_word else "by field")


class _Fp8(_Stated):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] | None = None
    modules_to_not_convert: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None

    def read(self) -> Quantisation:
        scheme = Scheme("fp8", 8, self.weight_block_size or (0, 0))
        ignored = self.modules_to_not_convert or self.ignored_layers or ()
        return Quantisation("FP8", (scheme,), ignored, with_head=False)


_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
]


class _Weights(_Stated):
    type: Literal["int", "float"] = "int"
    num_bits: _Bits = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["weight", "static", False] | None = None  # the library has dropped "group"


class _Group(_Stated):
    targets: tuple[str, ...] = ("Linear",)
    weights: _Weights | None = None
    format: _Format | Literal["dense"] | None = None


class _Sparsity(_Stated):
    format: Literal["dense"] = "dense"


class _CompressedTensors(_Stated):
    format: _Format | Literal["dense"] | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: tuple[str, ...] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def read(self) -> Quantisation:
        if self.transform_config:
            raise ValueError("transform_config rotates activations at run time")
        groups = (self.config_groups or {}).values()
        schemes = tuple(self._scheme(each, each.weights) for each in groups if each.weights)
        return Quantisation("compressed-tensors", schemes, self.ignore or ())

    def _scheme(self, group: _Group, weights: _Weights) -> Scheme:
        if (group.format or self.format) == "dense":
            raise ValueError("format is 'dense', so its weights were saved before they were compressed")
        block = weights.block_structure or (1, max(weights.group_size or 0, 0))
        if weights.type == "int":
            return Scheme("int", weights.num_bits, block, not weights.symmetric, targets=group.targets)
        if weights.num_bits == 8:
            return Scheme("fp8", 8, block, targets=group.targets)
        if (weights.num_bits, weights.group_size) != (4, 16):
            raise ValueError(f"its floats of {weights.num_bits} bits are not NVFP4")
        return Scheme("nvfp4", 4, block, targets=group.targets)


class _ModelOptLayer(_Stated):
    quant_algo: _Algorithm


class _ModelOpt(_Stated):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None  # None if only the KV cache is quantised
    quantized_layers: dict[str, _ModelOptLayer] = {}
    ignore: tuple[str, ...] | None = None
    exclude_modules: tuple[str, ...] | None = None

    def read(self) -> Quantisation:
        targets: dict[str, list[str]] = {}
        for name, layer in self.quantized_layers.items():
            targets.setdefault(layer.quant_algo, []).append(name)
        if self.quant_algo == "MIXED_PRECISION" and not targets:
            raise ValueError("quantized_layers is missing")
        if self.quant_algo and not targets:
            targets[self.quant_algo] = ["Linear"]
        schemes = tuple(
            Scheme("nvfp4", 4, (1, 16), targets=tuple(names))
            if "NVFP4" in algorithm
            else Scheme("fp8", 8, targets=tuple(names))
            for algorithm, names in targets.items()
        )
        return Quantisation("ModelOpt", schemes, self.ignore or self.exclude_modules or ())


_READERS: dict[str, Callable[[Any], Quantisation]] = {
    "awq": lambda stated: _Awq.model_validate(stated).read(),
    "gptq": lambda stated: _Gptq.model_validate(stated).read(),
    "fp8": lambda stated: _Fp8.model_validate(stated).read(),
    "compressed-tensors": lambda stated: _CompressedTensors.model_validate(stated).read(),
    "modelopt": lambda stated: _ModelOpt.model_validate(stated.get("quantization", stated)).read(),
}


def read_quantisation(
    name: str, config: Mapping[str, Any], modelopt: Mapping[str, Any]
) -> Quantisation | None:
    """From the checkpoint's config.json and its MODELOPT_CONFIG. None if it is not quantised."""
    levels = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    found = (level.get(key) for level in levels for key in CONFIG_KEYS)
    stated = next(filter(None, found), None)
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    if isinstance(own := config.get("quantization"), dict) and "bits" in own:
        raise converted(name, "MLX")
    if method is None and modelopt:
        method, stated = "modelopt", modelopt
    if stated is None:
        return None
    if method == "bitsandbytes" or (
        isinstance(stated, dict) and {"load_in_4bit", "load_in_8bit"} & {*stated}
    ):
        raise ModelError(f"{name} is quantised with bitsandbytes, which Foveal does not read. {WHAT_TO_USE}")
    if not isinstance(method, str) or method.lower() not in _READERS:
        raise ModelError(
            f"{name} is already quantised, and Foveal does not read its quant_method, "
            f"{method!r:.60}. {WHAT_TO_USE}"
        )
    try:
        return _READERS[method.lower()](stated)
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise ModelError(
            f"Foveal does not read the variant of {method} in {name}: in quantization_config, {reason}. "
            "Use the checkpoint that it was made from, or another quantised version of it."
        ) from error


def converted(name: str, kind: Literal["GGUF", "MLX"]) -> ModelError:
    """The refusal of a conversion for another runtime, which changes tensors' names and layouts."""
    runtime = "llama.cpp" if kind == "GGUF" else "mlx-vlm and mlx-lm"
    return ModelError(f"{name} is in {kind} format, for {runtime}, which Foveal does not read. {WHAT_TO_USE}")
