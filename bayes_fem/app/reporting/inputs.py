"""What a run says of the files that it read: the columns that it took, and the rows it skipped."""

from typing import Any

from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting.report import Report
from bayes_fem.io.files import listed_names
from bayes_fem.io.sources import InputRecord

# A raster can lack millions of points, which would swamp the summary.
_MOST_LINES_KEPT = 1000
_UNUSED_SHOWN = 6


def put_inputs(file: ProblemFile, report: Report) -> None:
    """Record the input files in the summary, and describe each at the start of the printed text.

    Call it after the problem's tables have been read. It does not communicate.
    """
    report.summary["inputs"] = {key: _entry(source) for key, source in file.sources.items()}
    report.lines[:0] = [line for each in file.sources.items() for line in _lines(*each)]


def _entry(source: InputRecord) -> dict[str, Any]:
    return {
        "file": str(source.path),
        "rows": source.count,
        "columns": dict(source.roles),
        **({"on_globe": True} if source.on_globe else {}),
        "trend": list(source.trend),
        "unused": list(source.unused),
        "skipped": [
            {"reason": reason.what, "count": len(lines), "lines": list(lines[:_MOST_LINES_KEPT])}
            for reason, lines in source.skipped.items()
        ],
    }


def _lines(key: str, source: InputRecord) -> list[str]:
    parts = [", ".join(f"{role} = {text!r}" for role, text in source.roles.items())]
    if source.on_globe:
        parts.append("on the globe, with lengths in km")
    if source.trend:
        parts.append(f"trend {listed_names(source.trend)}")
    if source.unused:
        more = ", ..." if len(source.unused) > _UNUSED_SHOWN else ""
        parts.append(f"not used: {listed_names(source.unused[:_UNUSED_SHOWN])}{more}")
    columns = "; ".join(filter(None, parts))
    return [
        f"Read {key} from {source.path}, {source.count:,} point(s){columns and ': '}{columns}",
        *(f"  {omission}" for omission in source.omissions()),
    ]
