"""One reader for each file format. `formats.read_file` picks among them."""
