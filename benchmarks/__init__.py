"""`make bench`, `make check-gpu` and the trace. The manual's reference has their methods and figures."""
