"""Work spread over a Ray cluster, through Ray Data. Each worker loads the model once."""

import logging
import os
import pickle
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from unittest.mock import patch
from urllib.parse import urlsplit

from foveal.api.choices import placed_folder, recipe_for
from foveal.api.loading import load_model
from foveal.api.model import Model
from foveal.api.settings import LoadSettings
from foveal.errors import FovealError, extra
from foveal.manifest import is_folder, read_manifest
from foveal.paths import user_path
from foveal.progress import log
from foveal.runtime.host import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

LOCAL = "local"
_MOST_TRIES = 5  # Ray tries a dead worker's task for ever, even one that kills each worker
_MOST_BLOCKS = 4096
_CONNECT_TIMEOUT_S = 5
# Ray has no public setting for either of these.
_LOOPBACK_PATCHES: dict[str, object] = {
    # With no dashboard and no statistics, this server would still call the clouds' metadata addresses.
    "ray._private.node.Node.start_api_server": lambda *arguments, **options: None,
    # Ray reads this from the environment on import, and the program may have imported it already.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
}


@dataclass(frozen=True)
class _Reply(Generic[Result]):
    """What a worker sends back to the driver. A worker's own log is not shown to the user."""

    outcome: Result | FovealError
    warnings: list[str]

    def result(self) -> Result:
        for warning in self.warnings:
            log.warning("%s", warning)
        if isinstance(self.outcome, FovealError):
            raise self.outcome
        return self.outcome


class _WarningRecorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _reply_of(work: Callable[[], Result]) -> _Reply[Result]:
    log.addHandler(recorder := _WarningRecorder())
    try:
        return _Reply(work(), recorder.messages)
    except FovealError as error:
        return _Reply(error, recorder.messages)
    finally:
        log.removeHandler(recorder)


class Cluster:
    def __init__(self, ray: Any, loading: LoadSettings) -> None:
        self._ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = gpus_needed(loading)
        cores = [
            int(each.get("CPU", 0)) // (int(each.get("GPU", 0)) // gpus if gpus else 1)
            for each in nodes
            if each.get("GPU", 0) >= gpus
        ]
        threads = loading.threads or min(filter(None, cores), default=1)
        self._needs = {"num_cpus": threads, "num_gpus": gpus}
        self._loading = loading.model_copy(update={"threads": threads})
        self.workers = sum(
            int(min(each.get("CPU", 0) // threads, each.get("GPU", 0) // gpus if gpus else float("inf")))
            for each in nodes
        )
        if not self.workers:
            raise FovealError(
                f"No node of the Ray cluster has {threads} CPUs and {gpus} GPUs for a worker. "
                "Add such a node, or change --threads or --device."
            )

    def for_model(self, loading: LoadSettings) -> "Cluster":
        """The same cluster, with workers that load another model."""
        return Cluster(self._ray, loading)

    def call(self, work: Callable[[LoadSettings], Result]) -> Result:
        """Call `work` with the load settings, on a node that can run the model."""
        with self._faults():
            reply: _Reply[Result] = self._ray.get(
                self._ray.remote(**self._needs)(_call).remote(work, self._loading, Path.cwd())
            )
        return reply.result()

    def map(
        self, work: Callable[[Model, Sequence[Item]], Iterable[Result]], items: Sequence[Item], group: int
    ) -> Iterator[Result]:
        """`work` gets up to `group` items at a time, and results come as they are ready."""
        ray, group = self._ray, max(1, min(group, len(items) // self.workers))
        rows = [
            {"at": at, "items": pickle.dumps(items[at : at + group])} for at in range(0, len(items), group)
        ]
        workers = min(self.workers, len(rows))
        with self._faults():
            tries = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Tries).remote()
            results = ray.data.from_items(rows, override_num_blocks=min(len(rows), _MOST_BLOCKS)).map(
                _Worker,
                fn_constructor_args=(self._loading, work, Path.cwd(), tries),
                compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
                **self._needs,
            )
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                for row in batch["outcome"]:
                    yield from pickle.loads(row).result()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise FovealError(
                f"The Ray cluster gave up: {reason:.300} The finished work is kept. Check that each node has "
                "the same version of Foveal and enough memory, and run the command again."
            ) from error


def _call(work: Callable[[LoadSettings], Result], loading: LoadSettings, here: Path) -> _Reply[Result]:
    _go_to(here)
    return _reply_of(lambda: work(loading))


def _go_to(here: Path) -> None:
    with suppress(OSError):  # then a relative path is reported as missing
        os.chdir(here)


class _Tries:
    def __init__(self) -> None:
        self._counts = Counter[int]()

    def another(self, task: int) -> int:
        self._counts[task] += 1
        return self._counts[task]


class _Worker:
    def __init__(
        self, loading: LoadSettings, work: Callable[..., Iterable[Any]], here: Path, tries: Any
    ) -> None:
        self._loading, self._work, self._tries = loading, work, tries
        self._model: Model | None = None
        _go_to(here)

    def __call__(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        return {"outcome": pickle.dumps(_reply_of(lambda: self._run(row)))}

    def _run(self, row: Mapping[str, Any]) -> list[Any]:
        import ray

        if ray.get(self._tries.another.remote(int(row["at"]))) > _MOST_TRIES:
            raise FovealError(
                f"{_MOST_TRIES} workers died on the same task, perhaps from lack of memory. The finished "
                "work is kept. Run the command without --ray to see where it stops."
            )
        self._model = self._model or load_model(self._loading)
        return list(self._work(self._model, pickle.loads(row["items"])))


@contextmanager
def connected(address: str, loading: LoadSettings) -> Iterator[Cluster]:
    """Connect to a cluster for the block. A program that was already connected to Ray stays connected."""
    with ExitStack() as stack:
        # Ray's core prints errors about how Ray Data uses it.
        stack.enter_context(patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}))
        if address == LOCAL:
            stack.enter_context(on_loopback())
        with extra("ray", "--ray"):
            import ray
            import ray.data
        if not ray.is_initialized():
            own = {"include_dashboard": False, "num_cpus": usable_cores()} if address == LOCAL else {}
            try:
                _check_reachable(address)
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
            except (OSError, ValueError, RuntimeError) as error:
                raise FovealError(
                    f"Cannot reach Ray at {address:.200}: {str(error).rstrip('.')}. "
                    "Give the head node's HOST:PORT, or auto, or local."
                ) from error
            stack.callback(ray.shutdown)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        cluster = Cluster(ray, loading)
        log.info("Workers on the Ray cluster: %d.", cluster.workers)
        yield cluster


def _check_reachable(address: str) -> None:
    """Ray would try a dead address for a quarter of an hour."""
    if address not in (LOCAL, "auto"):
        place = urlsplit(address if "://" in address else f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError("it has no host or no port")
        socket.create_connection((place.hostname, place.port), _CONNECT_TIMEOUT_S).close()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep a cluster that is started in this block on this machine, where no other can reach it."""
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with patch.dict(os.environ, settings), ExitStack() as patches:
        with extra("ray", "--ray"):
            import ray
        for name, replacement in _LOOPBACK_PATCHES.items():
            try:
                patches.enter_context(patch(name, replacement))
            except (AttributeError, ImportError) as error:
                raise FovealError(
                    f"Ray {ray.__version__} has no {name}. Foveal needs it to keep --ray local off the "
                    "network, so no cluster was started. Install Ray 2.61, or start a cluster yourself and "
                    "give its HOST:PORT."
                ) from error
        yield


def gpus_needed(loading: LoadSettings) -> int:
    """How many GPUs Ray must reserve for a process that loads a model with these settings.

    Ray numbers a process's GPUs from 0, so one that uses cuda:1 needs two.
    """
    folder = user_path(loading.model)
    if is_folder(folder):
        placement = placed_folder(folder, read_manifest(folder), loading.placement)
    else:
        placement = recipe_for(loading).placement
    places = (*placement.stages, placement.tower)
    return max((int(each.unit or 0) + 1 for each in places if each.device == "cuda"), default=0)
