"""What `tinyds inspect` finds, as plain data. Nothing is changed."""
