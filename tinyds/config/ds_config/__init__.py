"""Everything that tinyds does with a DeepSpeed config file, in the order in which it happens.

1. `file.py` reads it.
2. `translate.py` turns its batch, precision, optimizer and schedule into our settings, which every engine obeys.
3. `keys.py` names each key that is unknown, or that its table ignores or refuses. It also warns
   where the result will not be DeepSpeed's.
4. `resolve.py` fills in its "auto" values from the final settings, and gives the config that ZeRO runs with.
5. `validate.py` checks that against DeepSpeed's own schema. It alone imports DeepSpeed, and only for a ZeRO run.
"""
