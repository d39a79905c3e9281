import os
import sys

import pytest

from halograph.flows.reports import terminal
from support.awkward import AWKWARD
from support.cli import wait_until


def test_a_pipe_hears_at_once_and_again_during_a_long_stage(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_SECONDS", 0.02)
    with terminal.progress_display() as display:
        assert capsys.readouterr().err.startswith("Starting...\n")
        display.stage_started("ingest")
        wait_until(lambda: "In ingest, " in capsys.readouterr().err, 30)


def test_a_reader_that_has_gone_does_not_fail_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with pytest.raises(BrokenPipeError), open(writer, "w") as pipe:  # on closing, as the line is still in its buffer
        monkeypatch.setattr(sys, "stderr", pipe)
        terminal.Lines().log("epoch 1/1")
        survived = True
    assert survived


@pytest.mark.parametrize("kind", [terminal.Bars, terminal.Lines])
def test_a_warning_is_shown_as_text(kind, capsys):
    kind().warn("\x1b[2J [bold]a[/bold] :smile: ftp://me:s3cret@127.0.0.1")
    assert capsys.readouterr().err == "Warning: \\x1b[2J [bold]a[/bold] :smile: ftp://me:***@127.0.0.1\n"


def test_a_table_has_one_line_for_each_name(capsys):
    terminal.print_table(["[red]worker"], [[name] for name in AWKWARD])
    shown = [name.replace("\r", "\\r").replace("\x1b", "\\x1b") for name in ("[red]worker", *AWKWARD)]
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == shown
