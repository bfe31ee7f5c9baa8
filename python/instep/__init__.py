"""PyTorch distributed training that never hangs without saying why."""

__version__ = "0.1.0"
