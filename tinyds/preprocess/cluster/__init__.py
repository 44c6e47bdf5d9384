"""--scheduler: the same prep on a Dask cluster, with the same bytes as its result.

One machine packs in a single pass, in which a document's fate depends on all that came before. Here the workers scan
the input first, so that the client can settle those things from a few numbers for each document. Then each worker
encodes its own inputs to files, and last the workers copy those tokens into shards, as the client has laid them out.

`packing.py` tells that story. `client.py` and `worker.py` are the two ends of a task, and only they import Dask.
"""
