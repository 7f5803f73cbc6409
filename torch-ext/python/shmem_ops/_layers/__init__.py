"""What the drop-ins share."""
