"""Small random retrievers, saved by transformers and by colpali-engine, and those two as oracles."""

import json
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy, edit_json, randomise

# On import it would change how transformers saves Qwen3-VL, for every other test too.
with patch("transformers.conversion_mapping.register_checkpoint_conversion_mapping"):
    from colpali_engine import models as colpali

ENGINE_CLASSES = {
    "qwen2_vl": "ColQwen2",
    "qwen2_5_vl": "ColQwen2_5",
    "qwen3_vl": "ColQwen3",
    "qwen3_5": "ColQwen3_5",
    "idefics3": "ColIdefics3",
}
# Later releases of colpali-engine changed it, after the published models were trained.
COLSMOL_PAGE = "<|im_start|>User: Describe the image.<image><end_of_utterance>"
ADAPTED = r"(.*(model).*(down_proj|gate_proj|up_proj|k_proj|q_proj|v_proj|o_proj).*$|.*(custom_text_proj).*$)"


def _beside_files(backbone, folder):
    folder = copy(backbone, folder)
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    return folder


def transformers_layout(backbone, folder, width=128, **prompts):
    folder = _beside_files(backbone, folder)
    config = hf.ColQwen2Config(vlm_config=hf.AutoConfig.from_pretrained(backbone), embedding_dim=width)
    randomise(hf.ColQwen2ForRetrieval(config)).save_pretrained(folder)
    images = hf.AutoImageProcessor.from_pretrained(backbone, backend="pil")
    hf.ColQwen2Processor(images, hf.AutoTokenizer.from_pretrained(backbone), **prompts).save_pretrained(
        folder
    )
    return folder


def engine_layout(backbone, folder, seed=0):
    """With the tensor names of the published files."""
    config = hf.AutoConfig.from_pretrained(backbone)
    folder = _beside_files(backbone, folder)
    model = randomise(getattr(colpali, ENGINE_CLASSES[config.model_type])(config), seed)
    if config.model_type == "qwen3_5":  # its backbone's weights were chosen so that each part counts
        assert not model.load_state_dict(hf.AutoModel.from_pretrained(backbone).state_dict(), False)[1]
        config.retrieval_attention_contract = "causal"
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {_published(name, config.model_type): tensor.data for name, tensor in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _published(name, kind):
    return name if kind.startswith("qwen3") else name.replace("language_model.", "model.")


def engine_adapter(base, folder):
    """With the adapted oracle. A B of zero or a scale of 1 would hide a mistake."""
    oracle = EngineOracle(base)
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules=ADAPTED, task_type="FEATURE_EXTRACTION")
    oracle.model = peft.get_peft_model(oracle.model, settings).eval()
    torch.manual_seed(1)
    for name, parameter in oracle.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.3)
    oracle.model.save_pretrained(folder := _beside_files(base, folder))
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    rename(folder / "adapter_model.safetensors", lambda name: _published(name, oracle.kind))
    return folder, oracle


def rename(path, change):
    tensors = {change(name): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})


def _unpadded(vectors, inputs):
    return [each[mask.bool()].numpy() for each, mask in zip(vectors, inputs["attention_mask"], strict=True)]


class TransformersOracle:
    def __init__(self, checkpoint):
        self.model = hf.ColQwen2ForRetrieval.from_pretrained(checkpoint, dtype=torch.float32)
        self.processor = hf.ColQwen2Processor.from_pretrained(checkpoint)
        self.processor.image_processor = hf.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")

    @torch.no_grad()
    def run(self, inputs, three_axes=True):
        """Left to itself, it gives a page the positions of a text."""
        positions = None
        if three_axes and "image_grid_thw" in inputs:
            visual = (inputs["input_ids"] == self.processor.image_token_id).int()
            positions, _ = self.model.vlm.get_rope_index(
                inputs["input_ids"],
                visual,
                image_grid_thw=inputs["image_grid_thw"],
                attention_mask=inputs["attention_mask"],
            )
        return self.model(**inputs, position_ids=positions, output_hidden_states=True)

    def pages(self, images, **options):
        inputs = self.processor(images=images)
        return _unpadded(self.run(inputs, **options).embeddings, inputs)

    def queries(self, texts):
        inputs = self.processor(text=texts)
        return _unpadded(self.run(inputs).embeddings, inputs)


class EngineOracle:
    def __init__(self, checkpoint):
        self.kind = kind = json.loads(Path(checkpoint, "config.json").read_text())["model_type"]
        name = ENGINE_CLASSES[kind]
        self.model, loaded = getattr(colpali, name).from_pretrained(
            checkpoint, dtype=torch.float32, output_loading_info=True
        )
        assert not loaded["missing_keys"] and not loaded["unexpected_keys"]
        self.processor = getattr(colpali, name + "_" * (kind == "qwen2_5_vl") + "Processor").from_pretrained(
            checkpoint
        )
        self.processor.image_processor = hf.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
        if kind == "idefics3":
            self.processor.image_seq_len, self.processor.tokenizer.pad_token = 4, "<|im_end|>"
            self.processor.visual_prompt_prefix = COLSMOL_PAGE
        self._ending = "\n" * (kind == "idefics3")

    @torch.no_grad()
    def run(self, inputs):
        return _unpadded(self.model(**inputs), inputs)

    def pages(self, images):
        return self.run(self.processor.process_images(images))

    def queries(self, texts):
        """In the form of its releases up to 0.3.10, which trained the published checkpoints.

        The retrievers on Qwen3 came later, and take today's form.
        """
        if self.kind.startswith("qwen3"):
            return self.run(self.processor.process_queries(texts))
        suffix = self.processor.query_augmentation_token * 10 + self._ending
        return self.run(self.processor.process_queries([f"Query: {each}" for each in texts], suffix=suffix))
