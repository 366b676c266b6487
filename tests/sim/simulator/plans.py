"""From a seed to a scenario: a job of any shape, and dense faults, most of them aimed at a phase."""

import random

from msgspec.structs import replace
from simulator.scenario import Fault, Scenario, Settings

_SIZES = {1: 600, 2: 400, 3: 350, 4: 130, 5: 60, 8: 35, 16: 15, 32: 6, 64: 4}
_ROUNDS = [(4, 1, 0), (4, 1, 1), (8, 2, 2), (12, 3, 1)]
_KINDS = {
    "crash": 8, "raise": 3, "pause": 10, "stick": 4, "seek": 1, "cut": 14, "break": 6, "break_always": 1,
    "half_reduce": 6, "half_commit": 10, "corrupt": 1.5, "corrupt_commit": 1, "nan_update": 2,
    "huge_update": 2, "bug": 0.5, "bad_batch": 0.5, "deadly_batch": 0.3, "nan_batch": 0.4,
    "bad_host": 0.5, "bad_line": 0.1, "preempt": 2, "lose": 7, "delay": 7, "repeat": 7,
    "stall_storage": 1.5, "fill_storage": 1.5, "read_only": 0.5, "stop": 1, "pause_roster": 2,
    "kill_roster": 1, "kill_lighthouse": 4, "slow": 5, "refuse_joiners": 1.5,
}  # fmt: skip
_OF_HOSTS = {
    "lose_host": 5, "lose_partner": 2, "lose_pair": 1, "power_cut": 2, "notice_host": 3, "cut_store": 3,
    "rot": 3, "rot_everywhere": 2, "crash": 6, "drain_host": 1.5, "nan_commit": 0.3,
    "spoil_host": 1, "withhold_hosts": 2, "refuse_hosts": 0.5,
}  # fmt: skip
_PHASES_FOR_HOSTS = {"": 12, "copying": 5, "restoring": 5, "standby": 1, "closing": 2, "parked": 1}
_COMMANDS = {"scale": 3, "drain": 3, "save": 2, "rollback": 1.5, "stop_command": 0.3}
_PHASES = {
    "": 30, "voting": 8, "reducing": 10, "confirming": 14, "committing": 14, "training": 5, "fetching": 4,
    "donating": 3, "joining": 3, "announcing": 3, "restoring": 2, "standby": 2, "closing": 2, "saving": 2,
    "parked": 2, "rescuing": 2,
}  # fmt: skip


def scenario_for(seed):
    """Return the seed's scenario. Any change to the order of the draws gives every seed another one."""
    rng = random.Random(seed)

    def pick(weights):
        return rng.choices(list(weights), list(weights.values()))[0]

    size = pick(_SIZES)
    if size >= 8:
        size = rng.choice([size, rng.randint(size // 2 + 2, size)])
    sync_steps, fragments, delay = rng.choice(_ROUNDS) if rng.random() < 0.45 else (1, 1, 0)
    span = rng.choice([15, 30, 60])
    has_outages = rng.random() < 0.1
    settings = Settings(
        replicas=size,
        min_replicas=min(size, rng.choice([1, 1, 1, 2, max(2, size // 2)])),
        standbys=rng.choice([0, 0, 1]),
        host=rng.choice(["controller", "torchrun"]),
        steps=rng.choice([1_000_000] * 5 + [span]),
        sync_steps=sync_steps,
        fragments=fragments,
        delay=delay,
        grows=sync_steps > 1 and seed % 5 == 0,
        step_seconds=0.5 if sync_steps == 1 else 0.25,
        save_steps=rng.choice([0, 8, 8, 40]),
        batches=rng.choice([0] * 9 + [span]),
        hang_seconds=rng.choice([6.0, 20.0]),
        outage_seconds=60.0 if has_outages else 900.0,
        pulse_seconds=1.0,
        max_restarts=rng.choice([2, 8, 8]),
        max_skipped=rng.choice([0, 2]),
        quiet_at=span + (rng.choice([80.0, 220.0]) if has_outages else rng.choice([1.0, 5.0, 30.0])),
        reruns=True,
        seed=seed,
    )
    # Each run leaves out some kinds, so that the others are not always hidden behind them.
    kinds = {kind: weight for kind, weight in _KINDS.items() if rng.random() < 0.6 or kind == "half_commit"}
    longest = 300 if has_outages else rng.choice([2, 8, 40])
    faults = []
    per_second = rng.choices([0.05, 0.3, 1, 2, 3], [1, 2, 2, 2, 2])[0]
    for _ in range(int(span * per_second * max(1, size / 4) ** 0.5)):
        kind = pick(kinds)
        at = round(2 + span * rng.random(), 2)
        fields = {"slot": rng.choice(["any"] * 12 + [rng.randrange(size)] * 7 + ["all"])}
        if phase := pick(_PHASES):
            fields |= {"phase": phase, "after": rng.choice([0.0, 0.0, round(0.03 * rng.random(), 3)])}
        fields["seconds"] = round(0.05 + longest * rng.random() ** 3, 2)
        if kind == "cut":
            fields["peer"] = rng.choice(
                [rng.randrange(size), "all", "roster", "lighthouse", "controller", "world"]
            )
            fields["way"] = rng.choice(["both", "both", "in", "out"])
        elif kind in ("lose", "delay", "repeat"):
            fields |= {"number": rng.randint(1, 8 * size), "seconds": min(fields["seconds"], 3.0)}
        elif kind in ("bug", "bad_batch", "bad_line", "deadly_batch", "nan_batch"):
            fields |= {"number": rng.randint(1, int(2 * at) + 8), "seconds": 1e9}
            fields["slot"] = "all" if kind == "bug" else rng.randrange(size)
        faults.append(Fault(kind, at, **fields))
    faults += _operations(seed, size, span)
    if rng.random() < (0.9 if size == 1 else 0.6):
        settings = _with_hosts(settings)
        faults += _faults_of_hosts(settings, span, longest)
    return Scenario(_with_data(settings, span), tuple(sorted(faults, key=lambda fault: fault.at)))


def _with_hosts(settings):
    """Give the job memory copies, and replicas of several ranks."""
    rng = random.Random(f"hosts {settings.seed}")
    is_small = settings.replicas < 5
    settings = replace(
        settings,
        copies=True,
        hosts_per_replica=rng.choice([1, 2, 2, 3]) if is_small else 1,
        ranks_per_host=rng.choice([1, 1, 2]),
        spares=rng.choice([0, 1, 1, 2]),
        racks=rng.choice([0, 0, 2]),
        copy_steps=rng.choice([1, 3, 3, 12]),
        partners=rng.random() < 0.9,
        queue_seconds=rng.choice([0.3, 0.3, 3.0, 10.0]),
        max_host_failures=rng.choice([1, 3, 3]),
    )
    num_hosts = (settings.replicas + settings.standbys) * settings.hosts_per_replica
    return replace(settings, pool=rng.choice([0, num_hosts + rng.randint(0, 3)]))


def _faults_of_hosts(settings, span, longest):
    """Some of these come in bursts that strike every replica, so that the job must go on from memory."""
    rng = random.Random(f"faults of hosts {settings.seed}")
    kinds = {kind: weight for kind, weight in _OF_HOSTS.items() if rng.random() < 0.7 or kind == "crash"}
    faults = []
    for _ in range(int(span * rng.choice([0.07, 0.2, 0.5]))):
        [kind] = rng.choices(list(kinds), list(kinds.values()))
        [phase] = rng.choices(list(_PHASES_FOR_HOSTS), list(_PHASES_FOR_HOSTS.values()))
        fault = Fault(
            kind,
            at=round(2 + span * rng.random(), 2),
            slot="all" if kind == "crash" else rng.choice(["any", rng.randrange(settings.replicas)]),
            phase=phase,
            after=round(0.3 * rng.random() ** 2, 3) if phase else 0.0,
            seconds=round(0.05 + max(longest, 30) * rng.random() ** 2, 2),
            number=rng.randint(1, settings.hosts_per_replica),
        )
        faults.append(fault)
        if kind != "crash" and not phase and rng.random() < 0.3:
            faults.append(Fault("crash", round(fault.at + 0.5 * rng.random() ** 3, 2), slot="all"))
    return faults


def _operations(seed, size, span):
    """Two jobs in three have an operator."""
    rng = random.Random(f"operator {seed}")
    used = {kind: weight for kind, weight in _COMMANDS.items() if rng.random() < 0.7 or kind == "save"}
    kinds = rng.choices(list(used), list(used.values()), k=rng.choice([0, 0, 2, 4, span // 4, span]))
    return [
        Fault(kind, round(0.5 + span * rng.random(), 2), number=rng.randint(1, size + 3)) for kind in kinds
    ]


def _with_data(settings, span):
    rng = random.Random(-settings.seed)
    size = settings.replicas
    is_indexed = rng.random() < 0.3
    return replace(
        settings,
        indexed=is_indexed,
        batches=settings.batches * (size if is_indexed else 1),
        shards=rng.choice([0, 0, 1, 2 * size + 1]),
        tokens=rng.choice([0] * 19 + [span * size]),
        keeps_batch=rng.choice([None, None, None, True, False]),
        shrink_seconds=rng.choice([5.0, 300.0]),
        passes=rng.choice([1, 1, 2]) if settings.sync_steps == 1 else 1,
        parts=rng.choice([1, 4]),
        turn_steps=rng.choice([4, 100]),
    )
