"""How a transfer fails."""


class TransferError(ConnectionError):
    """The donor is gone, refused us, or sent something else than it should."""


class RdmaError(TransferError):
    """Verbs failed, or the other end has none. TCP to the same donor may still work."""
