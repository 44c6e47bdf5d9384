"""tinyds."""
