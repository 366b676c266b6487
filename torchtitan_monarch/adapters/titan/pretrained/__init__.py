"""This package connects Hugging Face's Llama and Qwen3 to TorchTitan.

`hf_models/` has what needs no TorchTitan.
"""
