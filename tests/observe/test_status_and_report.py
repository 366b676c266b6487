import json
import math
import os
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest
from scripted_run import TRACEBACK, ScriptedRun

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe import report, status
from torchtitan_monarch.store.events import EVENTS_FILE


@pytest.fixture
def status_of(capsys):
    def read(run):
        assert status.main(run.dir, as_json=True) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return read


def run_of_this_minute(tmp_path, **launch):
    run = ScriptedRun(tmp_path)
    run.now = time.time()
    return run.launch(**launch).round()


class Page(HTMLParser):
    def __init__(self, run_dir):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed((run_dir / report.REPORT_FILE).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_status_of_a_live_run(tmp_path, status_of):
    run = run_of_this_minute(tmp_path, pid=os.getpid(), host=socket.gethostname())
    now = status_of(run.fail(1).recover(1).fail(1, cause="hang"))
    assert (now["status"], now["step"], now["num_up"], now["findings"]) == ("running", 20, 1, [])
    assert now["failures_by_host"] == {"node1": 2}
    assert [(r["state"], r["hosts"], r["restarts"], r["last_cause"]) for r in now["replicas"]] == [
        ("training", ["node0"], 0, None),
        ("restarting", ["node1"], 1, "hang"),
    ]


def test_a_run_whose_controller_is_gone_has_crashed(tmp_path, status_of):
    with subprocess.Popen(["true"]) as gone:
        pass
    now = status_of(run_of_this_minute(tmp_path, pid=gone.pid, host=socket.gethostname()))
    assert (now["status"], now["num_up"], now["seconds_left"]) == ("crashed", 0, None)


def test_a_reused_pid_is_not_the_controller(tmp_path, status_of):
    run = ScriptedRun(tmp_path).launch(pid=os.getpid(), host=socket.gethostname())
    assert status_of(run)["status"] == "crashed"


def test_a_run_on_another_host_is_judged_by_the_age_of_its_events(tmp_path, status_of):
    assert status_of(run_of_this_minute(tmp_path / "new", pid=1, host="other"))["status"] == "running"
    assert status_of(ScriptedRun(tmp_path / "old").launch(pid=1, host="other"))["status"] == "silent"


def test_findings_say_whether_the_model_is_fine(tmp_path, status_of):
    run = ScriptedRun(tmp_path).launch().round()
    run.emit("commit", replica=1, step=10, digest="another")
    run.emit("step", replica=0, step=11, loss=math.nan)
    run.fail(1).emit("host_retired", host="node1")
    run.emit("replica_given_up", replica=1)
    assert status_of(run.finish("failed", detail="too few replicas"))["findings"] == [
        "The job failed: too few replicas",
        "The loss is nan at step 11.",
        "Replicas disagreed on the committed state 1 time.",
        "The job gave up on replica 1.",
        "Host node1 was retired after 1 failure.",
    ]


def test_status_as_text(tmp_path, capsys):
    ScriptedRun(tmp_path).launch().round().fail(1, cause="hang\x1b[2J").recover(1).finish()
    status.main(tmp_path, as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"step 20/100", "loss 5.0000", "goodput 70.0%", "1 ended 20 1 hang - node1"} <= set(lines)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("none", ["sync Exact mode"]), ("diloco", ["sync DiLoCo, in rounds of 10 steps"]), (None, [])],
)
def test_status_names_the_sync_method_if_the_record_has_it(tmp_path, capsys, status_of, method, expected):
    settings = {"sync_settings": {"semi_sync_method": method}} if method else {}
    run = ScriptedRun(tmp_path).launch(sync_steps=10, **settings).round()
    assert status_of(run)["sync_method"] == method
    status.main(tmp_path, as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("sync")] == expected


def test_a_folder_without_a_run_is_bad_input(tmp_path):
    with pytest.raises(ConfigError, match="dump_folder"):
        status.main(tmp_path, as_json=False)
    (tmp_path / EVENTS_FILE).touch()
    with pytest.raises(ConfigError, match="no events"):
        report.main(tmp_path, None)


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path):
    markup = "<script>x</script> & <img src=a> $\\frac$ {{ 7 }}"
    run = ScriptedRun(tmp_path / "<i>run").launch(platform=markup).round().fail(0).recover(0)
    run.fail(1, cause=markup, detail=markup, hosts=[markup], log=markup).emit("warning", detail=markup)
    run.emit("validation", replica=0, step=20, loss=4.25)
    baseline = ScriptedRun(tmp_path / "clean").launch().round().round().finish()
    assert report.main(run.dir, str(baseline.dir)) == 0
    page = Page(run.dir)
    assert not {"script", "i", "link"} & set(page.tags)
    assert [link.split(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 5
    for wanted in (markup, TRACEBACK, "promote 3.0 s", "4.2500", "baseline 100.0%"):
        assert wanted in page.text


def test_the_report_of_a_long_run_stays_small(tmp_path):
    run = ScriptedRun(tmp_path).launch()
    for _ in range(400):
        run.fail(1).recover(1)
    run.fail(1, detail="a long log line\n" * 100_000)
    report.main(tmp_path, None)
    assert Page(tmp_path).tags.count("details") == report.MAX_FAILURES
    assert (tmp_path / report.REPORT_FILE).stat().st_size < 1_000_000


def test_a_run_that_has_only_started_needs_no_torch(tmp_path):
    ScriptedRun(tmp_path).emit("job_started", format=1, step=0, num_replicas=2)
    code = (
        "import sys; from torchtitan_monarch.observe import report, status\n"
        "status.main(sys.argv[1], False); report.main(sys.argv[1], None); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert "No loss has been logged yet." in Page(tmp_path).text
