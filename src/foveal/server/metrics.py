"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foveal.engine.job import Job
from foveal.engine.prompt_job import PromptJob

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "foveal_requests",
            "Requests by route and status. The status is 499 if the client left.",
            ("route", "status"),
            registry=own,
        )
        self.open_requests = Gauge(
            "foveal_requests_open", "Requests that are being received, queued or answered.", registry=own
        )
        self.running = Gauge("foveal_sequences_running", "Sequences in prefill or decoding.", registry=own)
        self.waiting = Gauge("foveal_sequences_waiting", "Sequences that wait to be scheduled.", registry=own)
        self._prompt = Counter(
            "foveal_prompt_tokens", "Prompt tokens, computed or taken from the cache.", registry=own
        )
        self._cached = Counter("foveal_cached_tokens", "Prompt tokens from the cache.", registry=own)
        self._generated = Counter(
            "foveal_generated_tokens", "Tokens of the answers that have ended.", registry=own
        )
        self._first = Histogram(
            "foveal_first_token_seconds",
            "Time to the first token, including the time in the queue.",
            buckets=_SECONDS,
            registry=own,
        )

    def ended(self, job: PromptJob) -> None:
        self._prompt.inc(min(job.computed, len(job.prompt.token_ids)))
        self._cached.inc(job.reused)
        self._generated.inc(len(job.token_ids))
        if isinstance(job, Job) and job.token_ids:
            self._first.observe(job.first_token_s)
