"""Telling the details of a method apart from progress, among the records of the log."""

import logging

DETAIL = {"is_detail": True}
"""The `extra` of a log record that the commands show only with `--verbose`."""


def is_detail(record: logging.LogRecord) -> bool:
    """Whether a record was logged with `extra=DETAIL`."""
    return getattr(record, "is_detail", False)
