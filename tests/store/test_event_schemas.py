import re
from pathlib import Path

import msgspec
import numpy as np

from torchtitan_monarch.observe import notices
from torchtitan_monarch.store import events

DOCS = Path(__file__).parents[2] / "docs" / "events.md"
# A rank's link adds these to any event, so the docs may name them for one that does not require them.
ADDED = {"replica", "attempt"}


def table_rows(heading):
    tables = [block for block in DOCS.read_text().split("\n\n") if block.startswith(f"| {heading} |")]
    return [line.split("|")[1:] for table in tables for line in table.splitlines()[2:]]


def names_in(cell):
    return re.findall(r"`(\w+)`", cell)


def test_the_docs_and_the_schemas_list_the_same_events_and_fields():
    documented = {names_in(name)[0]: set(names_in(fields)) for name, fields, *_ in table_rows("Event")}
    documented["commit"] = {name for cell, *_ in table_rows("`commit` field") for name in names_in(cell)}
    assert documented.keys() == events.SCHEMAS.keys()
    for name, schema in events.SCHEMAS.items():
        fields = {field.name: field for field in msgspec.structs.fields(schema) if field.name != "time"}
        unlisted = {added for added in ADDED - documented[name] if not fields[added].required}
        assert documented[name] == fields.keys() - unlisted, name


def test_a_line_begins_with_its_time_and_leaves_out_only_defaults():
    event = events.RestoredEvent(step=0, path=None, digest="d", replica=1, attempt=0, time=2.5)
    raw = events.to_raw(event)
    head = [("time", 2.5), ("event", "restored"), ("replica", 1), ("attempt", 0)]
    assert list(raw.items()) == [*head, ("step", 0), ("path", None), ("digest", "d")]
    assert events.from_raw(raw) == event


def test_a_recipes_scalars_become_numbers():
    raw = events.to_raw(events.ValidationEvent(step=np.int64(3), loss=np.float32(0.5)))
    assert msgspec.json.encode(raw) == b'{"event":"validation","step":3,"loss":0.5}'


def test_each_notice_names_only_fields_of_its_event():
    for schema, template in notices.TEMPLATES.items():
        assert set(re.findall(r"{(\w+)}", template)) <= set(schema.__struct_fields__), schema
