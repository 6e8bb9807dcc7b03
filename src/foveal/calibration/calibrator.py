"""Calibrates one checkpoint: it writes its samples as a plainly rounded model, and is then rounded again."""

import gc
import shutil
from collections.abc import Callable
from pathlib import Path

from foveal.calibration.layers import round_layers
from foveal.calibration.samples import BATCH, Sample, write_samples
from foveal.compiler.folder import CalibrationJob
from foveal.errors import ModelError, RequestError
from foveal.frontend.frontend import Frontend
from foveal.graph.rounded import Rounded
from foveal.packed_folders import packed_folder
from foveal.progress import log
from foveal.runtime.devices import BACKENDS


def calibrate(
    job: CalibrationJob, load: Callable[[Path, int], Frontend], threads: int | None
) -> dict[str, Rounded]:
    """`load` opens a compiled folder on the CPU, for a batch of that size."""
    log.info("Writing samples to calibrate on")
    samples = _samples(job, load)
    gc.collect()  # the engine has cycles, and its memory is needed now
    shutil.rmtree(packed_folder(job.plain_folder), ignore_errors=True)
    log.info("Calibrating on %s tokens", f"{sum(len(each.embeddings) for each in samples):,}")
    cores = BACKENDS["cpu"](threads).threads
    return round_layers(job.blueprint, job.tensors, job.precision, samples, job.scratch, cores)


def _samples(job: CalibrationJob, load: Callable[[Path, int], Frontend]) -> list[Sample]:
    frontend = load(job.plain_folder, BATCH)
    try:
        return write_samples(frontend, with_pictures=not job.blueprint.text_only)
    except RequestError as error:
        raise ModelError(
            f"{frontend.manifest.source} cannot generate the calibration samples, so leave --calibrate out. "
            f"{error}"
        ) from error
