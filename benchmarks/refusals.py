"""The time and the memory that it takes to refuse input past each stated limit."""

import tempfile
import time
from pathlib import Path

import psutil

import foveal
from benchmarks.figures import table
from benchmarks.machine import describe_machine
from foveal.allocator import release_freed
from foveal.runtime.host import peak_bytes
from tests.support.oversized import oversized


def main() -> None:
    model, rows = foveal.load(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (medium, options, words) in oversized(Path(scratch)).items():
            release_freed()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            held, begun = psutil.Process().memory_info().rss, time.perf_counter()
            try:
                model.generate("What is this?", [medium], **options)
            except foveal.RequestError as error:
                assert words in str(error), error
                rows.append(
                    (name, f"{time.perf_counter() - begun:.2f}", f"{(peak_bytes() - held) / 1e6:.0f}")
                )
            else:
                raise AssertionError(f"{name} was not refused.")
    print(f"{describe_machine()}\n\n{table(['Input', 'Seconds', 'MB more at the peak'], rows)}")


if __name__ == "__main__":
    main()
