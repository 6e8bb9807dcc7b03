"""Each label's probability, computed the slow way: one run for each spelling, with nothing left out."""

import numpy as np

logsumexp = np.logaddexp.reduce


def log_softmax(values):
    values = np.array(values, np.float64)
    return values - logsumexp(values, axis=-1, keepdims=True)


def spelt(rows_for, tokenizer, text, ends):
    """The log-probability of `text` and then of any token in `ends`."""
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    rows = log_softmax(rows_for(ids))
    return rows[range(len(ids)), ids].sum() + logsumexp(rows[len(ids), ends])


def tokens_starting(tokenizer, characters):
    texts = {at: tokenizer.decode([at]) for at in range(len(tokenizer))}
    added = tokenizer.added_tokens_decoder
    return [at for at, text in texts.items() if text.startswith(tuple(characters)) and at not in added]


def label_logprobs(rows_for, tokenizer, labels, stops, leads=("", " ")):
    """`rows_for(ids)` gives the logits before each of `ids`, and after the last."""
    ends = [*stops, *tokens_starting(tokenizer, ".,;:!)\n")]
    scores = [
        logsumexp(
            [
                spelt(rows_for, tokenizer, lead + first + label[1:], ends)
                for lead in leads
                for first in {label[0].lower(), label[0].upper()}
            ]
        )
        for label in labels
    ]
    return log_softmax(scores)


def decoded_rows(model, prompt, media=(), before=(), **options):
    """From Foveal's ordinary decoding, one token a step, in an answer that starts with `before`."""
    return lambda ids: model._forced(prompt, media, options, [*before, *ids, 50])[len(before) :]


def transformers_rows(oracle, messages, **options):
    import torch

    inputs = oracle.inputs(messages, **options)

    def rows_for(ids):
        whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
        with torch.no_grad():
            output = oracle.model(**{**inputs, "input_ids": whole, "attention_mask": torch.ones_like(whole)})
        return output.logits[0, -len(ids) - 1 :].numpy()

    return rows_for
