"""Unmodified onnxruntime-genai, in a process of its own. Requests and replies are JSON."""

import json
import sys
from functools import cache

import numpy as np
import onnxruntime_genai as og


@cache
def loaded(folder, overlay):
    config = og.Config(folder)
    config.overlay(overlay)
    model = og.Model(config)
    return model, og.Tokenizer(model)


def answer(
    folder, tokens=8, messages=None, images=None, ids=None, tensors=None, overlay=None, search=None, then=None
):
    """The prompt is `messages`, with `images` through the processor, or `ids` with `tensors`.

    `then` are the ids of a second turn.
    """
    model, tokenizer = loaded(folder, json.dumps(overlay or {}))
    text = messages and tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    if images is not None:
        inputs = model.create_multimodal_processor()(text, images=og.Images.open(*images) if images else None)
        ids = inputs["input_ids"].as_numpy()
    prompts = np.atleast_2d(tokenizer.encode(text) if ids is None else ids).astype(np.int32)
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts), **search or {})
    generator = og.Generator(model, params)
    for name, values in (given := dict(np.load(tensors)) if tensors else {}).items():
        generator.set_model_input(name, values)
    generator.set_inputs(inputs) if images is not None else generator.append_tokens(prompts)
    logits, answers = generator.get_logits()[:, 0].tolist(), []
    while not generator.is_done() and len(answers) < tokens:
        generator.generate_next_token()
        answers.append(generator.get_next_tokens().tolist())
    if then:
        generator.get_logits()  # or the answer's last token never reaches the cache
        generator.append_tokens(np.int32([then]))
        logits = generator.get_logits()[:, 0].tolist()
    del given
    return {
        "ids": prompts[0].tolist(),
        "logits": logits,
        "tokens": np.transpose(answers).tolist(),
        "best": generator.get_sequence(0).tolist(),
    }


def reply(request):
    try:
        return answer(**request)
    except RuntimeError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    replies = list(map(reply, json.load(sys.stdin)))
    assert not {"foveal", "onnxruntime"} & sys.modules.keys()
    print(json.dumps(replies))
