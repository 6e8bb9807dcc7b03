"""An adapter whose base, as it names it, cannot be used."""

import shutil

import numpy as np
import pytest

import foveal
from foveal.api.settings import LoadSettings
from foveal.verify import report
from tests.support.checkpoints import copy, edit_json, edit_tensors, text_checkpoint
from tests.support.remote_checkpoints import write_adapter

QUANTISED = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
GONE = "/home/trainer/models/base"


@pytest.fixture
def sound(llama, tmp_path):
    """An adapter that names its base rightly."""
    write_adapter(tmp_path / "sound", llama, "model.layers.0.self_attn.q_proj", 64, 64)
    return tmp_path / "sound"


@pytest.fixture
def adapter(sound, tmp_path):
    edit_json(copy(sound, tmp_path / "adapter") / "adapter_config.json", base_model_name_or_path=GONE)
    return tmp_path / "adapter"


@pytest.fixture
def quantised(llama, tmp_path):
    edit_json(copy(llama, tmp_path / "llama-bnb-4bit") / "config.json", **QUANTISED)
    return tmp_path / "llama-bnb-4bit"


def logits(model, **options):
    return foveal.load(model, precision="f32", **options).logits("Hello")


def test_a_chosen_base_gives_the_same_model(adapter, sound, llama, quantised, tmp_path):
    expected = logits(sound)
    assert np.abs(expected - logits(llama)).max() > 0.01
    np.testing.assert_array_equal(logits(adapter, base=llama), expected)
    shutil.copy(quantised / "config.json", adapter)  # some trainers save the quantised model's config too
    folder = foveal.export(adapter, tmp_path / "out", precision="f32", base=str(llama))
    np.testing.assert_array_equal(logits(folder), expected)


def test_each_base_has_its_own_compiled_model(sound, llama, tmp_path, caplog):
    other = copy(llama, tmp_path / "other" / llama.name)
    edit_tensors(other, lambda tensors: tensors["lm_head.weight"].mul_(2))
    caplog.set_level("INFO", "foveal")
    for _ in range(2):
        np.testing.assert_allclose(logits(sound, base=other), 2 * logits(sound), atol=1e-5)
    assert caplog.text.count("Compiling to") == 2
    edit_tensors(other, lambda tensors: tensors["lm_head.weight"].mul_(2))
    np.testing.assert_allclose(logits(sound, base=other), 4 * logits(sound), atol=1e-5)


def test_the_error_blames_the_base_and_suggests_the_flag(adapter, sound, quantised, folder, tmp_path):
    for base, cause in (
        (quantised, "bitsandbytes"),
        (GONE, "no such directory"),
        (r"C:\models\base", "neither a directory nor a hub id"),
        ("owner/never-downloaded", "offline"),
        (sound, "an adapter too"),
        (folder, "compiled folder"),
    ):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
        for model, chosen, origin in ((adapter, None, "adapter_config.json"), (sound, base, "--base")):
            with pytest.raises(foveal.ModelError, match=f"{origin}\\. .*{cause}.* with --base") as caught:
                foveal.load(model, base=chosen, offline=True)
            assert f"cannot use the base model {base}," in str(caught.value)


def test_a_base_of_another_size(adapter, tmp_path):
    with pytest.raises(foveal.ModelError, match=r"has shape .* the base model .* --base"):
        foveal.load(adapter, base=text_checkpoint(tmp_path / "wide", hidden_size=128))


def test_a_base_with_no_weights_that_foveal_reads(adapter, llama, tmp_path):
    base = copy(llama, tmp_path / "llama-GGUF")
    (base / "model.safetensors").rename(base / "model.gguf")
    with pytest.raises(foveal.ModelError, match=r"llama-GGUF is in GGUF format.* with --base"):
        foveal.load(adapter, base=base)
    (base / "model.gguf").unlink()
    with pytest.raises(foveal.ModelError, match=r"llama-GGUF has no .* base of adapter.* --base"):
        foveal.load(adapter, base=base)


def test_a_base_is_only_for_an_adapter(llama, folder, sound, tmp_path):
    both = shutil.copytree(sound, copy(llama, tmp_path / "both"), dirs_exist_ok=True)
    for model in (llama, folder, both):
        with pytest.raises(foveal.ModelError, match="--base is for a LoRA adapter"):
            foveal.load(model, base=llama)
    with pytest.raises(foveal.ModelError, match="--base is for a LoRA adapter"):
        foveal.export(llama, tmp_path / "out", base=llama)


def test_verify_gives_the_base_to_the_reference_too(adapter, llama, tmp_path):
    def verify(model, reference=None, base=None):
        loading = LoadSettings(model=str(model), precision="f32", base=base, offline=True)
        return report.verify(loading, reference and str(reference)).first_difference

    folder = foveal.export(adapter, tmp_path / "out", precision="f32", base=llama)
    assert verify(adapter, base=llama) is None
    assert verify(folder, adapter, llama) is None
    assert verify(adapter, llama, llama) == "logits"
    with pytest.raises(foveal.FovealError, match=f"named {llama.name}.* --base"):
        verify(folder, adapter)
