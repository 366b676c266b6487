import http.client
import json
import socket
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scripted_run import ScriptedRun
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchtitan_monarch.adapters.titan.exporters import open_exporters
from torchtitan_monarch.adapters.titan.upstream import MetricsProcessor
from torchtitan_monarch.config.schema import MonarchConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.summary import summarize
from torchtitan_monarch.observe.tensorboard_file import TensorBoardFile

LOSS = "loss_metrics/global_avg_loss"


def config_with(bind=None, **metrics):
    return SimpleNamespace(
        metrics=MetricsProcessor.Config(**metrics),
        monarch=MonarchConfig(prometheus_bind=bind),
        to_dict=lambda: {"steps": 100},
    )


def launch_twice(run_dir, config):
    """The first launch reaches step 20, and the second resumes from step 10 and survives a failure."""
    run = ScriptedRun(run_dir)
    (exporter,) = run.listeners = open_exporters(config, run_dir)
    run.launch().round().round()
    exporter.close()
    (exporter,) = run.listeners = open_exporters(config, run_dir)
    run.launch(step=10).round().fail(1).recover(1).finish()
    exporter.close()


def test_everything_is_off_by_default(tmp_path):
    assert open_exporters(config_with(), tmp_path) == []


def test_tensorboard_gets_one_run_across_launches(tmp_path):
    launch_twice(tmp_path, config_with(enable_tensorboard=True))
    (folder,) = (tmp_path / "tb").iterdir()
    board = EventAccumulator(str(folder)).Reload()
    assert [point.step for point in board.Scalars(LOSS)] == list(range(1, 31))
    assert [point.value for point in board.Scalars("fault_tolerance/participants")] == [2, 2, 2]
    assert [point.value for point in board.Scalars("recovery/total_seconds")] == [15]
    assert board.Scalars("fault_tolerance/goodput")[-1].value == pytest.approx(summarize(tmp_path).goodput)


def test_wandb_gets_one_run_and_the_steps_that_are_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("SILENT", "DISABLE_GIT", "X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    launch_twice(tmp_path, config_with(enable_wandb=True))
    files = sorted(tmp_path.glob("tb/wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime)
    assert [path.name for path in files] == [f"run-{(tmp_path / 'tb/wandb_run_id').read_text()}.wandb"] * 2
    assert [row["step"] for row in wandb_rows(files[1]) if LOSS in row] == list(range(11, 31))


def wandb_rows(path):
    """The rows of an offline run that fits one block: a 7-byte header, then length-prefixed records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        items = Record.FromString(data[at + 7 : end]).history.item
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        at = end


def test_prometheus_serves_the_state(tmp_path, free_address):
    address = free_address()
    run = ScriptedRun(tmp_path)
    (exporter,) = run.listeners = open_exporters(config_with(address), tmp_path)
    run.launch().round().fail(1).recover(1).fail(0, cause="hang")
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    exporter.close()
    samples = {
        (sample.name.removeprefix("torchtitan_monarch_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("step",): 20,
        ("loss",): 5,
        ("goodput_ratio",): 0.7,
        ("participants",): 2,
        ("replica_up", "0"): 0,
        ("failures_total", "hang"): 1,
        ("host_failures_total", "node1"): 1,
        ("recovery_seconds_sum", "fetch"): 2,
    }
    assert {key: samples[key] for key in expected} == expected


def test_a_taken_port_and_an_unwritable_folder_only_warn(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(TensorBoardFile.close, "__defaults__", (0.5,))
    (tmp_path / "tb").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch_twice(tmp_path, config_with(f"127.0.0.1:{taken.getsockname()[1]}", enable_tensorboard=True))
    assert "Cannot serve Prometheus" in caplog.text
    assert f"could not be written to {tmp_path / 'tb'}" in caplog.text


@pytest.mark.parametrize("bind", ["9464", ":9464", "127.0.0.1:http", "127.0.0.1:70000"])
def test_a_malformed_bind_is_bad_input(tmp_path, bind):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        open_exporters(config_with(bind), tmp_path)
