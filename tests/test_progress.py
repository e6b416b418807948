"""Progress bars: on a terminal and in a notebook, after a delay, and never in a pipe."""

import io
import logging
import sys

import pytest
from mpi4py import MPI

from bayes_fem import progress
from bayes_fem.progress import print_line, progress_bar, tracked


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.delenv("BAYES_FEM_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)


def printed_by_nested_work(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar("fits") as task:
        task.update(1200, note="best 3.5")
        assert list(tracked("abc", "samples")) == ["a", "b", "c"]
    return stream.getvalue()


@pytest.mark.parallel
@pytest.mark.parametrize("stream", [Terminal, Notebook])
def test_rank_0_draws_one_line_and_clears_it(at_once, monkeypatch, stream):
    text = printed_by_nested_work(monkeypatch, stream())
    if MPI.COMM_WORLD.rank:
        assert not text
    else:
        assert "best 3.5" in text and "\n" not in text
        assert not text.rstrip("\r").rpartition("\r")[2].strip()


def test_a_pipe_gets_nothing_and_the_log_gets_lines(at_once, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "bayes_fem"):
        assert not printed_by_nested_work(monkeypatch, io.StringIO())
    assert caplog.messages[:2] == ["1,200 fits: best 3.5", "1 of 3 samples"]


def test_short_work_shows_nothing(monkeypatch):
    assert not printed_by_nested_work(monkeypatch, Terminal())


@pytest.mark.parametrize(("value", "stream"), [("1", io.StringIO), ("0", Terminal)])
def test_the_variable_overrules_the_stream(at_once, monkeypatch, value, stream):
    monkeypatch.setenv("BAYES_FEM_PROGRESS", value)
    assert bool(printed_by_nested_work(monkeypatch, stream())) == (value == "1")


def test_a_line_does_not_run_into_the_bar_and_an_error_removes_it(at_once, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    with pytest.raises(KeyError), progress_bar("samples", 8) as task:
        task.advance(2)
        print_line("news")
        raise KeyError
    assert "\rnews\n" in stream.getvalue() and "2 of 8 samples |" in stream.getvalue()
    assert not progress._running


def test_work_that_a_notebook_interrupted_does_not_keep_the_line(at_once, monkeypatch):
    interrupted = tracked(range(5), "stale things")
    next(interrupted)
    monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    assert "stale" not in printed_by_nested_work(monkeypatch, Notebook())
