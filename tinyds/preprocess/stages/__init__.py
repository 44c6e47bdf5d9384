"""What happens to documents between the readers and the encoder. A new stage is a file here, and a name in a list.

`pipeline.py` has the classes to build on: `Stage`, and the simpler `Check`.
"""

from tinyds.preprocess.pipeline import Check, Stage
from tinyds.preprocess.stages.check_ids import IdCheck
from tinyds.preprocess.stages.check_losses import LossCheck
from tinyds.preprocess.stages.check_markers import MarkerCheck
from tinyds.preprocess.stages.check_repeats import RepeatCheck
from tinyds.preprocess.stages.curate import CountCopies, Curate
from tinyds.preprocess.stages.holdout import Holdout
from tinyds.preprocess.stages.limit import Limit
from tinyds.preprocess.stages.overlap import OverlapRemoval, PackedOverlapRemoval

CHECKS: list[type[Check]] = [IdCheck, RepeatCheck, LossCheck, MarkerCheck]
# The scan sees what the first of these leave. Holdout comes after Curate, so that a fraction is one of what is left.
BEFORE_CURATION: list[type[Stage]] = [Limit, OverlapRemoval]
FROM_CURATION: list[type[Stage]] = [Curate, CountCopies, Holdout, PackedOverlapRemoval]
