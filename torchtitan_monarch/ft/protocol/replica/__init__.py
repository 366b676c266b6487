"""The replica's state machine. Start at `machine.step`, which takes an event and says what to do.

| File             | Holds                                                                     |
|------------------|---------------------------------------------------------------------------|
| `events.py`      | What happens to a replica                                                 |
| `effects.py`     | What the machine asks the runtime to do                                   |
| `state.py`       | What the machine remembers                                                |
| `machine.py`     | `step`, and the rules that hold in every phase                            |
| `sync.py`        | The phases training, joining, voting, reducing, confirming and committing |
| `shared_step.py` | How those differ with a sync at every step, and the standing quorum       |
| `retries.py`     | Watching peers, giving up a try at a sync, and voting again               |
| `heal.py`        | The phases standby, restoring, announcing and fetching                    |
| `shutdown.py`    | The phases closing, saving, parked, rescuing and ended                    |
| `actions.py`     | Small steps that several phases share, such as asking for a quorum        |

Each phase has a `become_*` function, which enters the phase and resets what it needs, and a `step_*`
function, which shows all that the phase does. Phases lead into each other, so their files import each other
as modules.
"""
