"""What the tests share: real ranks, faults, and independent references."""
