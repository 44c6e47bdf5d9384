"""`make bench`, `make check-gpu` and the trace. docs/performance.md and docs/gpu.md have methods and figures."""
