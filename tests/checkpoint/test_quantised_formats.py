"""Each quantised format, read tensor by tensor, against its own library; and what is refused."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import foveal
from foveal.checkpoint.quantised.settings import read_quantisation
from foveal.checkpoint.tensors import Tensors
from foveal.checkpoint.weight import gather, stack
from tests.support.checkpoints import copy, edit_json
from tests.support.helpers import assert_refused, cli
from tests.support.quantised_checkpoints import (
    EXACT,
    FORMATS,
    quantise,
    read_weights,
    words,
    write_weights,
)

NAME = "layer.weight"


def encoded(form, shape=(48, 96), name=NAME, seed=0):
    torch.manual_seed(seed)
    return form.encode(name, torch.randn(shape) * torch.rand(shape[-2], 1))


def opened(folder, config, parts, pickled=False):
    parts = {name: each.contiguous().clone() for name, each in parts.items()}
    path = folder / ("weights.bin" if pickled else "weights.safetensors")
    (torch.save if pickled else save_file)(parts, path)
    return Tensors([path], quantisation=read_quantisation("it", {"quantization_config": config}, {}))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=6)
@given(rows=st.integers(1, 20), columns=st.integers(2, 5), chunk=st.sampled_from([1, 700, 5000, 1 << 21]))
def test_any_cut_into_chunks_gives_the_librarys_weights(name, rows, columns, chunk, tmp_path_factory):
    shape = (16 * rows, 32 * columns)
    parts, widened = encoded(FORMATS[name], shape)
    with mock.patch("foveal.checkpoint.stored._CHUNK_VALUES", chunk):
        tensors = opened(tmp_path_factory.mktemp("one"), FORMATS[name].config, parts)
        weight = tensors.take(NAME, *shape)
        assert max(each.size for each in weight.chunks()) <= max(chunk, 16 * shape[1])
        # ModelOpt multiplies by the inverse of what compressed-tensors divides by.
        np.testing.assert_allclose(weight.whole(), widened, rtol=3e-7 if "modelopt" in name else 0)
    tensors.check_all_taken()
    assert tensors.parameters == widened.numel()
    assert bool(weight.codes) == (name in EXACT)


def test_gptq_in_a_pickle(tmp_path):
    parts, widened = encoded(FORMATS["gptq"])
    weight = opened(tmp_path, FORMATS["gptq"].config, parts, pickled=True).take(NAME, 48, 96)
    assert np.array_equal(weight.whole(), widened)


def test_moving_rows_keeps_the_codes_and_changing_values_drops_them(tmp_path):
    form = FORMATS["awq"]
    (first, a), (second, b) = (encoded(form, name=f"{each}.weight", seed=each) for each in (1, 2))
    tensors = opened(tmp_path, form.config, first | second | {"plain": torch.ones(48, 96)})
    one, two, plain = (tensors.take(name, 48, 96) for name in ("1.weight", "2.weight", "plain"))
    order = np.random.default_rng(0).permutation(48)
    for weight, expected in (
        (stack([one, two]).rows(40, 60), torch.cat([a, b])[40:60]),
        (one.reorder_rows(order), a[order]),
        (gather("both", [one, two]).matrix(1), b),
        (gather("both", [one, two]).reorder_rows(order), torch.stack([a, b])[:, order]),
    ):
        assert weight.codes and weight.shape == expected.shape
        assert np.array_equal(weight.whole(), expected)
    for weight in (one.map(np.negative), one.map_rows(lambda rows, _: -rows), stack([one, plain])):
        assert weight.codes is None and weight.sources == ("1.weight",)


@pytest.mark.parametrize("name", ["fp8", None])
def test_one_of_the_stacked_experts_is_read_alone(name, tmp_path):
    values = torch.randn(3, 48, 96)
    parts, widened = FORMATS[name].encode("experts", values) if name else ({"experts": values}, values)
    parts["experts"][0] = torch.nan  # reading this one would be an error
    tensors = opened(tmp_path, FORMATS["fp8"].config, parts)
    assert np.array_equal(tensors.take("experts", 3, 48, 96).matrix(2).whole(), widened[2])
    transposed = tensors.take("experts", 3, 48, 96).map(np.matrix_transpose, (3, 96, 48))
    assert np.array_equal(transposed.matrix(2).whole(), widened[2].T)


def test_gptq_zero_points_at_the_ends_of_their_range(tmp_path):
    """GPTQModel lowers a whole word, so a 0 borrows from its neighbour. To others, a stored 15 means 16."""
    parts = {"layer.qweight": torch.zeros(4, 8, dtype=torch.int32), "layer.scales": -torch.ones(1, 8).half()}
    zeros = torch.tensor([[0, 5, 0, 0, 15, 1, 8, 0]])
    parts["layer.qzeros"] = (words(zeros, 4).long() - 0x11111111).int()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    by_word = opened(tmp_path, config | {"meta": {"quantizer": ["gptqmodel:4.2.0"]}}, parts).take(NAME, 8, 32)
    assert by_word.codes and by_word.whole()[:, 0].tolist() == zeros[0].tolist()
    by_field = opened(tmp_path, config, parts).take(NAME, 8, 32)
    assert not by_field.codes and by_field.whole()[:, 0].tolist() == [16, 4, 16, 15, 14, 1, 8, 16]


def test_the_tensors_tell_whether_groups_are_shuffled(tmp_path):
    parts, widened = encoded(FORMATS["gptq, desc_act"])
    weight = opened(tmp_path, FORMATS["gptq, symmetric"].config, parts).take(NAME, 48, 96)
    assert not weight.codes and np.array_equal(weight.whole(), widened)


def test_only_a_bias_of_zeros_may_be_left_over(tmp_path):
    parts, _ = encoded(FORMATS["gptq"])
    for bias in (torch.zeros(48), torch.ones(48)):
        tensors = opened(tmp_path, FORMATS["gptq"].config, parts | {"layer.bias": bias})
        tensors.take(NAME, 48, 96)
        if bias.any():
            with pytest.raises(foveal.ModelError, match=r"layer\.bias is left over"):
                tensors.check_all_taken()
        else:
            tensors.check_all_taken()


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("awq", "qzeros", None, "layer.qzeros is missing"),
        ("awq", "scales", lambda each: each[:2], "does not fit"),
        ("awq", "scales", lambda each: each / 0, "NaN or infinity"),
        ("gptq, desc_act", "g_idx", None, "layer.g_idx is missing"),
        ("gptq, desc_act", "g_idx", lambda each: each - 1, "does not fit"),
        ("packed", "weight_shape", lambda each: each * 2, "does not fit"),
        ("packed, zero points", "weight_zero_point", None, "zero_point is missing"),
        ("packed, zero points", "weight_zero_point", lambda each: each[1:], "does not fit"),
        ("4 bits in bytes", "weight", lambda each: each * 3, "does not fit"),
        ("fp8", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8", "weight_scale_inv", lambda each: each[:, :5], "does not fit"),
        ("fp8", "weight", lambda each: each.float(), "weight_scale_inv is left over"),
        ("fp8", "weight", lambda each: each.to(torch.float8_e5m2), "F8_E5M2"),
        ("nvfp4", "weight_global_scale", None, "global_scale is missing"),
        ("nvfp4", "weight_global_scale", lambda each: each * 0, "NaN or infinity"),
        ("modelopt nvfp4", "pre_quant_scale", lambda _: torch.ones(96), "pre_quant_scale is left over"),
        ("packed", "weight_g_idx", lambda _: torch.ones(96).int(), "weight_g_idx is left over"),
    ],
)
def test_parts_that_do_not_fit_are_named(name, part, change, words, tmp_path):
    parts, _ = encoded(FORMATS[name])
    old = parts.pop(f"layer.{part}", None)
    parts |= {f"layer.{part}": change(old)} if change else {}
    with pytest.raises(foveal.ModelError, match=words):
        tensors = opened(tmp_path, FORMATS[name].config, parts)
        tensors.take(NAME, 48, 96).whole()
        tensors.check_all_taken()


def _group(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, which Foveal does not read"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "quant_method, 'hqq'"),
        ("int4", "quant_method, None"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend is 'llm-awq'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 3}}}, "bits is 3"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "mxfp4"),
        (
            {"quant_method": "compressed-tensors", "format": "dense", **_group()},
            "before they were compressed",
        ),
        ({"quant_method": "compressed-tensors", **_group(actorder="group")}, "actorder is 'group'"),
        ({"quant_method": "compressed-tensors", **_group(type="float", num_bits=4)}, "not NVFP4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotates activations"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
    ],
)
def test_run_and_inspect_refuse_other_formats_without_the_weights(stated, words, llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "checkpoint")
    (checkpoint / "model.safetensors").unlink()
    edit_json(checkpoint / "config.json", quantization_config=stated)
    for command in (["run", "Hi", "-m"], ["inspect"]):
        assert_refused(cli(*command, checkpoint), words, "checkpoint that it was made from")


def test_gguf_and_mlx_are_refused_with_what_to_use(llama, tmp_path):
    mlx, gguf, bare = copy(llama, tmp_path / "mlx"), copy(llama, tmp_path / "gguf"), tmp_path / "bare"
    edit_json(mlx / "config.json", quantization={"bits": 4}, quantization_config={"bits": 4})
    (gguf / "model.safetensors").rename(gguf / "model.gguf")
    bare.mkdir()
    (bare / "model.gguf").touch()
    for model in (mlx, gguf, bare, bare / "model.gguf", "owner/model-GGUF:Q4_K_M"):
        for command in (["run", "Hi", "-m"], ["inspect"]):
            result = cli(*command, model, "--offline")
            assert_refused(result, "MLX format" if model is mlx else "GGUF format", "AWQ, GPTQ, FP8")


def test_an_unquantised_mlx_conversion_is_named_where_it_does_not_fit(llama, tmp_path):
    checkpoint = copy(llama, tmp_path / "mlx")
    renamed = {f"language_model.{name}": each for name, each in read_weights(checkpoint).items()}
    save_file(renamed, checkpoint / "model.safetensors", metadata={"format": "mlx"})
    with pytest.raises(foveal.ModelError, match="MLX format"):
        foveal.load(checkpoint)


def test_the_settings_in_each_place_where_they_are_saved(llama, tmp_path):
    quantised, _ = quantise(llama, tmp_path, FORMATS["modelopt nvfp4"])
    stated = FORMATS["modelopt nvfp4"].config
    for config in ({"text_config": {"quantization_config": stated}}, {"compression_config": stated}):
        assert read_quantisation("it", config, {}).label == "ModelOpt NVFP4"
    edit_json(quantised / "config.json", quantization_config=...)
    with pytest.raises(foveal.ModelError, match="no quantization_config"):
        foveal.load(quantised)
    (quantised / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert foveal.load(quantised).generate("Hi", max_tokens=1).token_ids


def test_the_fingerprint_covers_the_scales(llama, tmp_path):
    quantised, _ = quantise(llama, tmp_path, FORMATS["awq"])
    before = json.loads((foveal.export(quantised, tmp_path / "a") / "foveal.json").read_text())
    tensors = read_weights(quantised)
    tensors["model.layers.1.mlp.up_proj.scales"] *= 2
    after = json.loads(
        (foveal.export(write_weights(quantised, tensors), tmp_path / "b") / "foveal.json").read_text()
    )
    assert before["fingerprint"] != after["fingerprint"]
