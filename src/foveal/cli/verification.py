"""How `foveal verify` prints its report."""

import json
import math
from dataclasses import asdict

from foveal.verify.report import Report
from foveal.verify.stages import Stage


def render(report: Report, *, as_json: bool) -> str:
    first = report.first_difference
    if as_json:
        stages = [
            asdict(each) | {"value": each.value if math.isfinite(each.value) else None, "passed": each.passed}
            for each in report.stages
        ]
        return json.dumps(
            {"passed": first is None, "first_difference": first, **asdict(report), "stages": stages}
        )
    verdict = (
        f"The first stage that differs is: {first}." if first else "Every stage is within its threshold."
    )
    skipped = [
        "Not compared, because the reference model or the folder's fixed shapes cannot take this input: "
        f"{case}."
        for case in report.skipped
    ]
    return "\n".join(
        [f"{report.precision} against {report.reference}", *map(_line, report.stages), *skipped, verdict]
    )


def _line(stage: Stage) -> str:
    where = f" ({stage.case})" if stage.case and stage.value else ""
    figures = f"{stage.value:.2g}, at most {stage.threshold:g}"
    return f"{stage.name:17}{'ok' if stage.passed else 'DIFFERS':9}{figures:24}{stage.measure}{where}"
