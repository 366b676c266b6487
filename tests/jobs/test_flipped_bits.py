"""Two replicas that sync at every step have no majority, and must still never keep a flipped bit."""

import json

from jobs import assert_same_weights, fault

SETTINGS = {
    "is_paced": False,
    "training": {"steps": 24},
    "fault_tolerance": {"semi_sync_method": "none", "min_replica_size": 2, "sync_steps": 4},
}


def test_no_flipped_bit_is_published_or_trained_on_and_no_sound_copy_is_lost(new_job):
    faults = [
        # The sound replica raises, and its peer looks well.
        fault("exception", 1, 7),
        fault("bit_flip", 0, 7),
        # A flip within a step, which only a comparison can find. Both raise before the next one.
        fault("bit_flip", 0, 13, "commit"),
        fault("exception", 0, 14),
        fault("exception", 1, 14),
        # A flip between two steps.
        fault("bit_flip", 1, 18),
    ]
    checkpoint = {"enable": True, "interval": 1000}
    job = (
        new_job(**SETTINGS, checkpoint=checkpoint, chaos={"enable": True, "faults": faults}).start().finish()
    )

    assert [(each["replica"], each["step"]) for each in job.events("state_corrupt")] == [(0, 7), (1, 18)]
    first, last = job.events("checkpoint")
    assert (first["replica"], first["step"], last["step"]) == (1, 6, 24)
    aside = [
        json.loads(path.read_text()) for path in job.run_dir.glob("checkpoint/set-aside/*/*/manifest.json")
    ]
    assert [each["step"] for each in aside] == [13, 13] and aside[0]["digest"] != aside[1]["digest"]
    assert [event["step"] for event in job.events("restored")] == [0, 0, 6, 6, 6, 6]
    assert job.events("replica_rejoined", replica=1, reason="corrupt")
    assert len({event["digest"] for event in job.events("commit", step=24)}) == 1

    reference = new_job(**SETTINGS, checkpoint={"enable": True, "interval": 6, "keep_latest_k": 0})
    assert_same_weights(job.checkpoint(6), reference.start().finish().checkpoint(6))
