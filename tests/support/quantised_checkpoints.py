"""Quantises a checkpoint, and also writes it as the format's own library widens it in float32.

auto-round and nvidia-modelopt bring many packages with them, so only proofs use them. The other tests write
AWQ, GPTQ and ModelOpt with the few lines here, which those proofs check.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.checkpoints import copy, edit_json

IN_DECODER = (
    r"(?!.*(vis(ual|ion)|router)).*\.(layers|h)\.\d+\..*(proj(_qkv|_z)?(\.weight)?|(c_attn|w1|w2)\.weight)$"
)


@dataclass(frozen=True)
class Format:
    config: dict
    # From a tensor's name and values to its stored parts, and to the values that those stand for.
    encode: Callable


def quantise(checkpoint, folder, form, chosen=IN_DECODER):
    """Writes `folder`/quantised and `folder`/widened. A weight's parts are spread over two shards."""
    files = sorted([*checkpoint.glob("*.safetensors"), *checkpoint.glob("*.bin")])
    read = {".safetensors": load_file, ".bin": torch.load}
    plain = {name: each.float().clone() for file in files for name, each in read[file.suffix](file).items()}
    stored = {}
    for name, values in plain.items():
        if values.ndim > 1 and re.match(chosen, name):
            parts, plain[name] = form.encode(name, values)
            stored |= parts
        else:
            stored[name] = values
    assert stored.keys() != plain.keys()
    quantised, widened = (
        write_weights(copy(checkpoint, folder / name), tensors)
        for name, tensors in (("quantised", stored), ("widened", plain))
    )
    edit_json(quantised / "config.json", quantization_config=form.config)
    return quantised, widened


def read_weights(checkpoint):
    files = checkpoint.glob("*.safetensors")
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def write_weights(checkpoint, tensors):
    for old in [*checkpoint.glob("model*"), *checkpoint.glob("pytorch_model*")]:
        old.unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        own = {name: each.contiguous().clone() for name, each in tensors.items() if places[name] == shard}
        save_file(own, checkpoint / shard, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    return checkpoint


def _named(name, parts):
    """`parts` are named as those of a layer's `weight` are. Stacked experts have no such suffix."""
    if name.endswith(".weight"):
        return {name.removesuffix("weight") + key: each for key, each in parts.items()}
    return {name + key.removeprefix("weight"): each for key, each in parts.items()}


def _ranges(weight, rows, columns):
    """The least and the greatest value of each block. The last blocks can be short."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.reshape(len(padded) // rows, rows, -1, columns)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compressed(storage, scale_type=torch.bfloat16, **settings):
    args = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(storage)

    def encode(name, weight):
        if weight.ndim == 3:
            parts, widened = zip(*(encode(name, each) for each in weight), strict=True)
            return {key: torch.stack([each[key] for each in parts]) for key in parts[0]}, torch.stack(widened)
        whole = {"tensor": weight.shape, "channel": (1, weight.shape[1])}
        low, high = _ranges(weight, *whole.get(args.strategy, args.block_structure or (1, args.group_size)))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight": weight}
        if "nvfp4" in storage:
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, state["weight_zero_point"] = calculate_qparams(
            low, high, args, state.get("weight_global_scale")
        )
        parts = compressor.compress(state | {"weight_scale": scale.to(scale_type).float()}, scheme)
        if "nvfp4" in storage:  # decompress always rounds these to bf16, so its two steps are taken in f32
            levels = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, torch.float32)
            scales = parts["weight_scale"].float()
            widened = dequantize(levels, scales, args=args, global_scale=parts["weight_global_scale"])
            assert torch.equal(widened.bfloat16(), compressor.decompress(parts, scheme)["weight"])
            parts["input_global_scale"] = torch.ones(1)
        else:
            widened = compressor.decompress(parts, scheme)["weight"]
            parts["weight_scale"] = parts["weight_scale"].to(scale_type)
        return _named(name, parts), widened

    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json"), "format": storage}
    config = {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}
    return Format(config | {"ignore": ["lm_head"], "sparsity_config": {}, "transform_config": {}}, encode)


def fp8(block):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))

    def encode(name, weight):
        values, scales = Fp8Quantize(quantizer).convert({name: weight}).values()
        widened = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        return {name: values, f"{name}_scale_inv": scales if block else scales.reshape(())}, widened

    return Format({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, encode)


def _affine(weight, bits, group, symmetric):
    """Levels [outputs, inputs], and their scales and zero points [outputs, groups]."""
    low, high = _ranges(weight, 1, group)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**bits - 1
    scales = ((high - low) / top).clamp(min=1e-5).half().float()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(1, top)
    groups = torch.arange(weight.shape[1]) // group
    return (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top), scales, zeros


def words(fields, bits, order=None):
    """Packs the last axis into int32."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))
    return ((fields[..., order] if order else fields) << torch.arange(0, 32, bits)).sum(-1).int()


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def awq(group, by_library=False):
    def encode(name, weight):
        levels, scales, zeros = _affine(weight, 4, group, symmetric=False)
        if by_library:
            library = pytest.importorskip("auto_round.export.export_to_awq.utils")
            layer = library.WQLinear_GEMM.from_linear(
                _linear(weight), 4, group, False, scales.T, zeros.T, "cpu"
            )
            widened = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
            return _named(name, layer.state_dict()), widened.T
        pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        parts = {"qweight": pack(levels.T), "qzeros": pack(zeros.T), "scales": scales.T.half()}
        groups = torch.arange(weight.shape[1]) // group
        return _named(name, parts), (levels - zeros[:, groups]) * scales[:, groups]

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Format(config, encode)


def gptq(bits, group, sym=False, desc_act=False, version="gptq", by_library=False):
    def encode(name, weight):
        outputs, inputs = weight.shape
        if by_library and desc_act and outputs > inputs:  # it cannot run these
            return {name: weight}, weight
        size = inputs if group == -1 else group
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        order = order if desc_act else torch.arange(inputs)
        levels, scales, zeros = _affine(weight[:, order], bits, size, sym)
        levels, groups = levels[:, order.argsort()], order.argsort() // size
        parts = {
            "qweight": words(levels, bits).T,
            "qzeros": words(zeros.T - int(version == "gptq"), bits),
            "scales": scales.T.half(),
            "g_idx": groups.int(),
        }
        if not by_library:
            return _named(name, parts), (levels - zeros[:, groups]) * scales[:, groups]
        module = "auto_round_extension.torch.qlinear_torch" + ("_zp" if version == "gptq" else "")
        layer = pytest.importorskip(module).QuantLinear(bits, group, inputs, outputs, True, g_idx=desc_act)
        layer.device = "cpu"
        if desc_act:  # it runs such layers, but does not pack them
            layer.load_state_dict(parts, strict=False)
        else:
            layer.pack(_linear(weight), scales, zeros, device="cpu")
        parts = {key: layer.state_dict().get(key, own) for key, own in parts.items()}
        layer.scales = layer.scales.float()
        return _named(name, parts), layer(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return Format(config | {"checkpoint_format": version}, encode)


def modelopt(algorithm, by_library=False):
    """In MIXED_PRECISION, the MLPs are NVFP4 and the rest is FP8."""

    def in_nvfp4(weight):
        if by_library:
            library = pytest.importorskip("modelopt.torch.quantization.qtensor")
            tensor, scale, second = library.NVFP4QTensor.quantize(weight, 16)
            widened = tensor.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
            return {
                "weight": tensor._quantized_data,
                "weight_scale": scale,
                "weight_scale_2": second,
            }, widened
        parts, widened = NVFP4.encode(".weight", weight)
        second = 1 / parts[".weight_global_scale"][0]
        own = {"weight": parts[".weight_packed"], "weight_scale": parts[".weight_scale"]}
        return own | {"weight_scale_2": second}, widened

    def in_fp8(weight):
        if by_library:
            library = pytest.importorskip("modelopt.torch.quantization.qtensor")
            tensor, scale = library.FP8QTensor.quantize(weight)
            return {"weight": tensor._quantized_data, "weight_scale": scale}, tensor.dequantize(scale=scale)
        parts, widened = fp8(None).encode("weight", weight)
        return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, widened

    def encode(name, weight):
        is_narrow = algorithm == "NVFP4" or (algorithm == "MIXED_PRECISION" and ".mlp." in name)
        parts, widened = (in_nvfp4 if is_narrow else in_fp8)(weight)
        scales = ["input_scale", *["k_scale"] * ("k_proj" in name), *["v_scale"] * ("v_proj" in name)]
        return _named(name, parts | dict.fromkeys(scales, torch.tensor(3.0))), widened

    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    if algorithm == "MIXED_PRECISION":
        config["quantized_layers"] = {
            "*.mlp.*": {"quant_algo": "W4A16_NVFP4"},
            "*attn.*": {"quant_algo": "FP8"},
        }
    return Format(config, encode)


def mixed(first, second):
    """Two schemes of compressed-tensors in one checkpoint. The MLPs take the second."""
    groups = {
        "attention": first.config["config_groups"]["group_0"],
        "mlp": second.config["config_groups"]["group_0"] | {"targets": ["re:.*mlp.*"]},
    }
    config = first.config | {"format": "mixed-precision", "config_groups": groups}
    return Format(config, lambda name, weight: (second if ".mlp." in name else first).encode(name, weight))


_packed = partial(compressed, "pack-quantized")
_floats = partial(compressed, "float-quantized", type="float")
NVFP4 = compressed("nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16)
# These keep their codes.
EXACT = {
    "awq": awq(32),
    "gptq": gptq(4, 64),
    "gptq, symmetric": gptq(4, 32, sym=True),
    "gptq, one group": gptq(4, -1),
    "gptq, second format": gptq(4, 32, version="gptq_v2"),
    "gptq, 2 bits": gptq(2, 32),
    "packed": _packed(num_bits=4, strategy="group", group_size=32),
    "packed, zero points": _packed(num_bits=4, strategy="group", group_size=32, symmetric=False),
    "packed, by row": _packed(torch.float16, num_bits=4, strategy="channel", symmetric=False),
    "4 bits in bytes": compressed("int-quantized", num_bits=4, strategy="group", group_size=32),
}
ROUNDED_AGAIN = {
    "awq, groups of 16": awq(16),
    "gptq, desc_act": gptq(4, 32, desc_act=True),
    "gptq, 8 bits": gptq(8, 64),
    "packed, 8 bits": _packed(num_bits=8, strategy="group", group_size=32, symmetric=False),
    "int8": compressed("int-quantized", strategy="channel"),
    "int8, zero points": compressed("int-quantized", strategy="tensor", symmetric=False),
    "floats": _floats(strategy="tensor"),
    "floats, by row": _floats(strategy="channel"),
    "floats, short blocks": _floats(strategy="block", block_structure=[24, 40]),
    "nvfp4": NVFP4,
    "floats and nvfp4": mixed(_floats(strategy="channel"), NVFP4),
    "fp8": fp8([16, 16]),
    "fp8, one scale": fp8(None),
    "modelopt nvfp4": modelopt("NVFP4"),
    "modelopt fp8": modelopt("FP8"),
    "modelopt mixed": modelopt("MIXED_PRECISION"),
}
FORMATS = EXACT | ROUNDED_AGAIN
BY_LIBRARY = {
    "auto-round's awq": awq(32, by_library=True),
    "auto-round's gptq": gptq(4, 32, by_library=True),
    "auto-round's gptq, 2 bits": gptq(2, 32, by_library=True),
    "auto-round's gptq, 8 bits": gptq(8, 32, by_library=True),
    "auto-round's gptq, desc_act": gptq(4, 32, desc_act=True, by_library=True),
    "auto-round's gptq, second format": gptq(4, 32, version="gptq_v2", by_library=True),
    "modelopt's nvfp4": modelopt("NVFP4", by_library=True),
    "modelopt's fp8": modelopt("FP8", by_library=True),
    "modelopt's mixed": modelopt("MIXED_PRECISION", by_library=True),
}
