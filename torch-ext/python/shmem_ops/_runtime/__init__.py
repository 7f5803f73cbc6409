"""Process groups, stores, the fall-back's collectives, transfers between hosts, and torch_npu."""
