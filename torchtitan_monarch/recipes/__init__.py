"""A model, a tokenizer and a dataloader that need no download, and the recipe made of them."""

from torchtitan_monarch.adapters.titan import patches

# Unpickling a config imports these modules, and so TorchTitan, before any other code of ours runs.
patches.install()
