"""When alerts are raised, and that no webhook or command can hold the job up or give a secret away."""

import http.server
import json
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from lab_network import wait_until
from msgspec.structs import replace
from operating import command
from scripted_run import ScriptedRun
from simulator import runs
from simulator.scenario import Scenario

from torchtitan_monarch import net
from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.clock import Clock
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.messages import Status
from torchtitan_monarch.ft.protocol.roster.state import new_roster
from torchtitan_monarch.ft.roster.alerts import AlertMonitor
from torchtitan_monarch.observe import alerts
from torchtitan_monarch.observe.alerts import Notifier
from torchtitan_monarch.store.events import to_raw

SECRET = "s3cret-path"


@pytest.fixture
def webhook(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "RETRY_SECONDS", (0.01, 0.01))
    monkeypatch.setenv("no_proxy", "*")
    hook = SimpleNamespace(statuses=[], bodies=[], file=tmp_path / "webhook")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            hook.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(hook.statuses.pop(0) if hook.statuses else 200)
            self.end_headers()

    with http.server.HTTPServer((net.LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hook.file.write_text(f"\ufeffhttp://{net.LOOPBACK}:{server.server_port}/{SECRET} \r\n")
        yield hook
        server.shutdown()


def problems_of(**settings):
    notifier = Notifier(AlertsConfig(**settings))
    notifier.send({"text": "hello"})
    notifier.close()
    return notifier.take_problems()


@pytest.mark.parametrize(
    ("faults", "kinds"),
    [
        ("crash at=10 slot=1\nscale at=20 number=1\nstop at=80", []),
        ("stick at=10 slot=all seconds=50", ["stalled", "recovered"]),
        ("pause at=10 slot=1 seconds=70", ["short", "recovered"]),
        ("bug at=10 slot=all number=40", ["failed"]),
    ],
)
def test_a_simulated_job_raises_each_alert_once(webhook, faults, kinds):
    config, events = AlertsConfig(webhook_file=str(webhook.file), stall_seconds=30, short_seconds=30), []
    alert_monitor = AlertMonitor(config, Notifier(config), "/run", lambda event: events.append(to_raw(event)))
    w = runs.new_world(
        Scenario.parse(f"host={'torchrun' if 'pause' in faults else 'controller'} quiet_at=100\n{faults}")
    )
    while w.now < 100 and (host := w.host):
        w.advance()
        alert_monitor.watch(host.machine)
    alert_monitor.close()
    assert [event["kind"] for event in events] == kinds
    assert sorted(body["kind"] for body in webhook.bodies) == sorted(kinds)
    assert all(body["text"].startswith("/run, step ") for body in webhook.bodies)


def test_saves_that_fall_due_and_never_come_raise_an_alert(webhook):
    config, events = AlertsConfig(webhook_file=str(webhook.file), stall_seconds=30), []
    alert_monitor = AlertMonitor(config, Notifier(config), "/run", lambda event: events.append(to_raw(event)))
    s = new_roster(replace(runs.new_world(Scenario.parse("quiet_at=1")).rules, save_steps=10), "roster")

    def kinds_after(seconds, step, saved_step):
        newest, saved = Status(commit_index=CommitIndex(1, step), step=step), CommitIndex(1, saved_step)
        later = replace(s, clock=Clock(seconds)).with_progress(newest=newest)
        alert_monitor.watch(later.with_saves(saved=saved, saved_step=saved_step))
        return [event["kind"] for event in events]

    assert kinds_after(1, 11, 10) == kinds_after(100, 29, 10) == kinds_after(120, 30, 10) == []
    assert kinds_after(131, 31, 10) == ["unsaved"]
    assert kinds_after(132, 32, 30) == ["unsaved", "recovered"]
    alert_monitor.close()


@pytest.mark.parametrize(("statuses", "num_tries", "problem"), [([503], 2, None), ([404], 1, "status 404")])
def test_a_webhook_is_tried_again_only_if_that_can_help(webhook, statuses, num_tries, problem):
    webhook.statuses += statuses
    assert (
        problems_of(webhook_file=str(webhook.file))
        == [f"the webhook answered with {problem}"][: bool(problem)]
    )
    assert webhook.bodies == [{"text": "hello"}] * num_tries


def test_a_webhook_that_hangs_is_left_behind(webhook, monkeypatch):
    monkeypatch.setattr(alerts, "CLOSE_SECONDS", 0.2)
    monkeypatch.setattr(alerts, "RETRY_SECONDS", ())
    with net.listen(net.LOOPBACK) as mute:
        webhook.file.write_text("http://{}:{}/{}".format(*mute.getsockname(), SECRET))
        assert problems_of(webhook_file=str(webhook.file)) == ["the webhook had not taken it after 0.2 s"]


@pytest.mark.parametrize(
    "text", [f"http://127.0.0.1:port/{SECRET}", f"url = {SECRET}", f"file:///{SECRET}", ""]
)
def test_a_bad_url_is_never_quoted(webhook, text):
    webhook.file.write_text(text)
    try:
        (said,) = problems_of(webhook_file=str(webhook.file))
    except ConfigError as error:
        said = str(error)
    assert "webhook" in said and SECRET not in said


def test_settings_that_cannot_work_are_refused_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match="is a URL") as refusal:
        AlertsConfig(webhook_file=f"http://127.0.0.1/{SECRET}")
    assert SECRET not in str(refusal.value)
    with pytest.raises(ConfigError, match="Cannot read"):
        Notifier(AlertsConfig(webhook_file=str(tmp_path / "missing")))
    with pytest.raises(ConfigError, match="a word of its own"):
        Notifier(AlertsConfig(command=["mail -s subject"]))


def test_a_command_that_fails_is_reported_and_one_that_hangs_is_killed(tmp_path, monkeypatch):
    assert problems_of(command=["sh", "-c", "exit 3"]) == ["the alert command exited with status 3"]
    monkeypatch.setattr(alerts, "TIMEOUT_SECONDS", 1.0)
    script = ["sh", "-c", 'sleep 100 & echo $! > "$0"; wait', str(tmp_path / "pid")]
    assert problems_of(command=script) == ["the alert command was killed after 1 s"]
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_the_check_for_cron_is_silent_until_the_run_needs_a_person(tmp_path):
    def check(age_seconds, play, status):
        run = ScriptedRun(tmp_path / str(time.monotonic_ns()))
        run.now = time.time() - age_seconds
        play(run.launch(stall_seconds=100, short_seconds=40).round())
        return command(SimpleNamespace(run_dir=run.dir), "status", "--check", status=status)

    def shrink(run):
        run.emit("job_resized", num_replicas=1)
        return lose_one(run)

    def lose_one(run):
        return run.fail(1).round().round().round().round().round().round()

    assert check(20, lambda run: None, 0) == check(80, shrink, 0) == ""
    assert check(9999, lambda run: run.finish(), 0) == check(9999, lambda run: run.finish("stopped"), 0) == ""
    assert "no commit for" in check(200, lambda run: None, 1)
    assert "1 of its 2 replicas" in check(80, lose_one, 1)
    assert "could not save step 4" in check(20, lambda run: run.emit("checkpoint_failed", step=4), 1)
    assert check(20, lambda run: run.emit("checkpoint_failed", step=4, is_skipped=True), 0) == ""
    assert "The job failed: no data" in check(20, lambda run: run.finish("failed", detail="no data"), 1)


@pytest.mark.parametrize("saves", [True, False])
def test_the_check_notices_saves_that_neither_succeed_nor_fail(tmp_path, saves):
    run = ScriptedRun(tmp_path)
    run.now = time.time() - 500
    run.launch(stall_seconds=100, save_steps=8)
    while run.now < time.time():
        run.round()
        if saves:
            run.emit("checkpoint", step=run.step)
    said = command(SimpleNamespace(run_dir=run.dir), "status", "--check", status=0 if saves else 1)
    assert saves or "saved nothing since step 0" in said
