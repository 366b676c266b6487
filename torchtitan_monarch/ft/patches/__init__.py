"""Every monkeypatch of torch or TorchFT in `ft/`, and every use of their private names."""
