"""Makes a random model write a given text, since no small model was trained to reason or to call tools."""

import math

from foveal.frontend import generation


def dictate(monkeypatch, tokenizer, text, then_ends=True):
    """Every answer starts with `text`. Returns a list that collects the token ids of each prompt."""
    tokens = tokenizer.encode(text, add_special_tokens=False) + [tokenizer.eos_token_id] * then_ends
    prompts = []

    def sampler(settings, prompt, bias):
        prompts.append(prompt)
        left = iter(tokens)

        def choose(logits):
            token = next(left, int(logits.argmax()))
            assert logits[token] > -math.inf, f"the grammar rules out {tokenizer.decode([token])!r}"
            return token

        return choose

    monkeypatch.setattr(generation, "Sampler", sampler)
    return prompts
