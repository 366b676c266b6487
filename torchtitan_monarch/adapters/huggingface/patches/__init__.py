"""Every patch and private name of transformers, Accelerate and TRL, with its reason and when it can go."""
