"""A chat template may write today's date. A run's data stays the same, whatever the clock then says."""

import json
import shutil
import time
from datetime import UTC, date, datetime, timedelta
from itertools import islice

import pytest
from release2_runs import FOLDER, unpack
from token_data import indexed, rows_of
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_monarch.config_registry import load
from torchtitan_monarch.data import chat_date
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.recipes import startup
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TURNS = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TEMPLATES = {
    "if it has a clock": "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + TURNS,
    "with the time": "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + TURNS,
    "for some chats": "{% if '7' in messages[0].content %}{{ strftime_now('%A') }}{% endif %}" + TURNS,
}
FIRST_DAY, NEXT_DAY = date(2031, 5, 9), date(2031, 5, 10)


@pytest.fixture
def set_clock(monkeypatch):
    """Sets the date of a new run, and the time zone, which moves the date that TorchTitan would write."""

    def set_clock(day, zone):
        monkeypatch.setattr(chat_date, "today", lambda: day)
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield set_clock
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    unpack("inputs", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def open_chats(template, run_dir, cache="cache", tokenizer=None):
    """As a new process does."""
    with open("model/chat_template.jinja", "w") as file:
        file.write(template)
    settings = {"format": "chat", "cache_folder": cache, "_run_dir": run_dir}
    tokenizer = tokenizer or HuggingFaceTokenizer(tokenizer_path="model")
    return indexed("chats.jsonl", tokenizer=tokenizer, shape=(2, 96), **settings)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_replica_reads_the_same_data_on_another_day_in_another_time_zone(inputs, set_clock, template):
    set_clock(FIRST_DAY, "WEST+12")
    first = open_chats(template, "run")
    set_clock(NEXT_DAY, "EAST-14")
    later = open_chats(template, "run", cache="another cache")

    assert later.state_dict() == first.state_dict()
    assert rows_of(islice(later, 20)) == rows_of(islice(first, 20))


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize("run_dir", ["new run", None])
def test_a_place_in_the_data_brings_its_date_to_another_run(inputs, set_clock, template, run_dir):
    set_clock(FIRST_DAY, "WEST+12")
    first = open_chats(template, "run")
    next(first)
    set_clock(NEXT_DAY, "EAST-14")
    later = open_chats(template, run_dir)
    assert rows_of(islice(later, 20)) != rows_of(islice(open_chats(template, "run"), 20))

    later.load_state_dict(first.state_dict())
    assert rows_of(islice(later, 20)) == rows_of(islice(first, 20))


def test_the_template_writes_the_first_day_and_changed_chats_are_still_refused(inputs, set_clock):
    set_clock(FIRST_DAY, "UTC")
    loader = open_chats(TEMPLATES["if it has a clock"], "run")
    ((ids, _, _), _) = rows_of([next(loader)])
    assert "09 May 2031" in HuggingFaceTokenizer(tokenizer_path="model").decode(ids)

    chats = inputs / "chats.jsonl"
    chats.write_text(chats.read_text().replace("+ 7", "+ 8"))
    with pytest.raises(ConfigError, match="is not the data that this run was saved with"):
        open_chats(TEMPLATES["if it has a clock"], "run").load_state_dict(loader.state_dict())


def test_a_template_with_no_date_leaves_no_trace_of_one(inputs):
    for tokenizer in (None, ByteTokenizer()):
        assert "date" not in json.loads(
            open_chats(TURNS, "run", tokenizer=tokenizer).state_dict()["fingerprint"]
        )
    assert not (inputs / "run").exists()


@pytest.mark.parametrize("is_in_new_folder", [False, True])
def test_the_controller_finds_the_date_of_a_run_of_release_2(inputs, set_clock, capsys, is_in_new_folder):
    """That run was made in a time zone a day behind UTC. tests/jobs/release2 resumes it."""
    set_clock(NEXT_DAY, "EAST-14")
    unpack("exact_chat", inputs)
    shutil.copy(FOLDER / "jobs/exact_chat.toml", "job.toml")
    (checkpoint,) = inputs.glob("run/checkpoint/step-*")
    flags = ["--dump_folder=new", f"--checkpoint.initial_load_path={checkpoint}"]
    flags += ["--checkpoint.no-initial_load_model_only"]

    startup.prepare_data(startup.with_job_defaults(load("job.toml", flags if is_in_new_folder else [])))

    began_at = next(read_events("run"))["time"]
    day = datetime.fromtimestamp(began_at, UTC).date() - timedelta(days=1)
    assert f"writes the date as {day} for the whole run" in capsys.readouterr().err
    assert chat_date.of_run(inputs / ("new" if is_in_new_folder else "run")) == day
