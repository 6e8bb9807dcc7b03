"""Requests for the engine, and helpers that reach into its private members."""

from tests.support.checkpoints import noise

REQUESTS = [
    {"prompt": "What is this? " * (1 + 9 * index), "media": [noise(40 + index, 50, index)] * (index % 3)}
    | {"max_tokens": 30 - 3 * index, "temperature": index % 2, "seed": index}
    for index in range(7)
]


def forced_together(model, requests):
    """Each request's logits, when all run at once and every answer is made to repeat token 50."""
    seen, jobs = [], []
    for request in requests:
        seen.append(rows := [])
        limit = {"max_tokens": request["max_tokens"]}
        jobs.append(
            model._job(request["prompt"], request["media"], limit, lambda x, to=rows: to.append(x) or 50)
        )
        model._engine.submit(jobs[-1])
    model._engine.run_until(lambda: all(job.outcome for job in jobs))
    assert {job.outcome for job in jobs} == {"length"}
    return seen


def count_work(model):
    """Counts the vision encoder's runs, and records the sequences, tokens and logits of each decoder run."""
    graphs, work = model._engine.graphs, {"passes": 0, "runs": []}
    encode, run = graphs.encode, graphs.run

    def counted_encode(feed):
        work["passes"] += 1
        return encode(feed)

    def counted_run(segments, embeddings, *others, **options):
        results = run(segments, embeddings, *others, **options)
        work["runs"].append((len(segments), len(embeddings), len(results[0])))
        return results

    graphs.encode, graphs.run = counted_encode, counted_run
    return work
