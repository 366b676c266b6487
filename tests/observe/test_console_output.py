import io
import os
import pty
import subprocess
import sys
import termios
import threading

from scripted_run import ScriptedRun

from torchtitan_monarch.observe.console import Console


def watched_run(tmp_path, stream):
    run = ScriptedRun(tmp_path)
    console = Console(stream, clock=lambda: run.now)
    run.listeners.append(console)
    return run, console


def test_one_line_for_each_failure_recovery_and_the_end(tmp_path):
    stream = io.StringIO()
    run, console = watched_run(tmp_path, stream)
    run.launch(step=10).round().fail(1)
    for replica in (0, 1):
        run.emit("sync_retried", replica=replica, step=20, detail="aborted")
    run.recover(1).finish("failed", detail="every slot was given up")
    console.close()
    lines = [line.split("  ", 1)[1] for line in stream.getvalue().splitlines() if " | " not in line]
    assert lines == [
        "starting 2 replicas on cpu",
        "resuming at step 10 from checkpoint/step-10",
        "replica 1 failed on node1 (exception): RuntimeError: HIP error: an illegal memory access; "
        "see logs/replica-1.0.log",
        "retrying the sync at step 20: aborted",
        "replica 1 is back after 15.0 s, with state from replica 0",
        "failed at step 30 after 30.0 s, loss 3.3333, 1 failure, goodput 70.0%: every slot was given up",
    ]


def test_control_characters_never_get_through(tmp_path):
    stream = io.StringIO()
    run, console = watched_run(tmp_path, stream)
    noise = "\x1b[31mred\x1b[0m\r\x07\x9b\x1b]0;title\x07 text"
    run.launch().fail(0, detail=noise, hosts=[noise], log=noise).emit("warning", detail=noise)
    console.close()
    assert "warning: red text\n" in stream.getvalue()
    assert stream.getvalue().replace("\n", "").isprintable()


def test_a_terminal_gets_one_line_that_is_rewritten_and_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 65))
    seen = ""

    def read_until(wanted):
        nonlocal seen
        while wanted not in seen:
            seen += os.read(reader, 4096).decode()

    with open(writer, "w") as stream:
        run, console = watched_run(tmp_path, stream)
        read_until("starting | launching")
        run.launch().round()
        read_until("step 10/100 | loss 10.5000 | 2/2 replicas up | 1 min 30 s left\r")
        termios.tcsetwinsize(writer, (24, 12))
        run.round()
        read_until("\r\x1b[Kstep 20/100\r")
        console.close()
    os.close(reader)
    assert seen.count("\n") == 1


def test_a_file_gets_plain_progress_lines(tmp_path):
    reader, writer = os.pipe()
    with open(reader) as lines, open(writer, "w") as stream:
        run, console = watched_run(tmp_path, stream)
        run.launch().round()
        run.now += 60
        line = next(line for line in lines if "step 10/100" in line)
        console.close()
    assert line[:-1].isprintable()


def test_a_stalled_stream_does_not_hold_up_the_job(tmp_path):
    stalled, released = threading.Event(), threading.Event()

    class Stalling(io.StringIO):
        def write(self, text):
            stalled.set()
            released.wait()
            return super().write(text)

    stream = Stalling()
    run, console = watched_run(tmp_path, stream)
    run.launch()
    stalled.wait()
    run.round().finish()
    released.set()
    console.close()
    assert "completed at step 10" in stream.getvalue()


def test_a_closed_pipe_does_not_change_the_exit_status():
    reader, writer = os.pipe()
    os.close(reader)
    code = (
        "from torchtitan_monarch.observe.console import Console\n"
        "console = Console(); console.on_event({'event': 'warning'}); console.close()"
    )
    result = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
