"""Every private name of torch that a script's adapter needs, with its reason and when it can go."""
