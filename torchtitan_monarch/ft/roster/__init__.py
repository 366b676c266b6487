"""The roster's host runs the roster's machine in the controller, or in the `lighthouse` command.

    host.py             feeds the machine with what the links bring, and carries out its effects
    link/               the TCP link between each process of the job and the host
    request_client.py   an operator's command leaves a request in the run folder
    request_server.py   the job takes the request from there, and asks the roster
    alerts.py           tells a person when the job is in trouble
    safeguards.py       says what a fault would cost, and which memory copy the job has
    event_loop.py       the one thread on which the host decides

Nothing here imports torch.
"""
