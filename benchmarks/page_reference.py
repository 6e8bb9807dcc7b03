"""transformers' greedy reading of a page, in f32."""

from functools import partial

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.page_readers import PROMPT
from foveal.conversion.markups import MARKUPS
from foveal.engine.drafts import Draft
from foveal.engine.repetition import RepetitionDetector

_GUESSES = 24


class Reference:
    def __init__(self, model: str) -> None:
        self._processor = AutoProcessor.from_pretrained(model)
        self._model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    @torch.inference_mode()
    def answer(self, page: Image.Image, similar: str) -> str:
        """Every token is transformers' top one. A `similar` answer only saves steps, as a draft.

        The answer ends at a loop, as Foveal's first reading does, and is not tried again.
        """
        tokenizer = self._processor.tokenizer
        decode = partial(tokenizer.decode, skip_special_tokens=False)
        draft = Draft(similar, partial(tokenizer.encode, add_special_tokens=False))
        detectors = [RepetitionDetector(decode), *MARKUPS["doctags"].loop_detectors()]
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[page], return_tensors="pt")
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        cache, prompt = output.past_key_values, inputs["input_ids"].shape[1]
        tokens, guesses = [], []
        while prompt + len(tokens) + _GUESSES < self._model.config.text_config.max_position_embeddings:
            for token, guess in zip(output.logits[0].argmax(-1).tolist(), [*guesses, None], strict=True):
                if token == tokenizer.eos_token_id:
                    return decode(tokens)
                tokens.append(token)
                draft.add(token, piece := decode([token]))
                if any(is_looping(token, piece) for is_looping in detectors):
                    return decode(tokens)
                if token != guess:
                    break
            if rejected := cache.get_seq_length() - (prompt + len(tokens) - 1):
                cache.crop(-rejected)
            guesses = draft.guess(_GUESSES)
            ids = torch.tensor([[tokens[-1], *guesses]])
            output = self._model(input_ids=ids, past_key_values=cache, use_cache=True)
        return decode(tokens)
