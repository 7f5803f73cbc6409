"""What the extension calls in Python: process groups, stores, the fall-back and torch_npu."""
