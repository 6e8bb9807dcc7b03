"""The decode rate with and without prompt lookup, on answers that copy their input or do not."""

import argparse
import inspect
import sys

import foveal
from benchmarks.figures import summary, table
from benchmarks.machine import describe_machine

_CODE = '''def mean(values):
    """The sum of the values, over their number."""
    if not values:
        raise ValueError("there are no values")
    total = 0
    for value in values:
        total += value
    return total / len(values)
'''
PROMPTS = {
    "Copy a text": f"Repeat this text exactly:\n\n{inspect.getdoc(foveal.load)}",
    "Edit code": f"Rename `total` to `result` in this function, and print the function:\n\n{_CODE}",
    "Write freely": "Write a short story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    def answer(prompt: str, *, lookup: bool) -> foveal.Answer:
        with foveal.load(given.model, prompt_lookup=lookup) as model:
            return model.generate(prompt, max_tokens=128, temperature=0)

    rows = []
    for task, prompt in PROMPTS.items():
        answers = [answer(prompt, lookup=lookup) for lookup in (False, True) * given.rounds]
        if any(each.token_ids != answers[0].token_ids for each in answers):
            sys.exit(f"{task}: the answers differ.")
        plain, ours = ([each.timings.decode_tokens_per_s for each in answers[at::2]] for at in (0, 1))
        gains = [one / other for one, other in zip(ours, plain, strict=True)]
        rows.append([task, len(answers[0].token_ids), *map(summary, (plain, ours, gains))])
    print(f"{describe_machine()}\n")
    print(table(["Task", "Tokens", "Without, tokens/s", "With, tokens/s", "Times faster"], rows))


if __name__ == "__main__":
    main()
