"""Checks that packed data suits a model, for training and for `tinyds eval` alike."""

from tinyds.config.bare_weights import folder_of_weights, has_config
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.data.packed import PackedFolder, require_tokenizer
from tinyds.models.files import config_file_of
from tinyds.models.weights import arguments_saved_with
from tinyds.tokenization.tokenizer import Tokenizer, open_tokenizer, tokenizer_files, tokenizer_folder

_MOST_SPARE_ROWS = 512  # by which models pad their vocabulary


def check_models_tokenizer(model: str, data: PackedFolder, packed_with: Tokenizer, guard: Guard) -> None:
    """Refuse data that was packed for another model. Weights with no tokenizer pass if their rows fit the data's."""
    folder = folder_of_weights(model)
    try:
        its_own = open_tokenizer(folder)
    except UserError as error:
        rows, ids = (config_file_of(model) or arguments_saved_with(model)).get("vocab_size"), data.manifest.vocab_size
        if has_config(model) and tokenizer_files(tokenizer_folder(folder)):
            problem = f"the data's tokenizer cannot be compared with the model's: {str(error).removesuffix('.')}"
            guard.refuse("unchecked-tokenizer", problem, "Mend the model's tokenizer files")
        elif isinstance(rows, int) and rows > ids + _MOST_SPARE_ROWS:
            problem = f"{model} has no tokenizer, and {rows:,} token ids where {data.path} has {ids:,}"
            guard.refuse("unchecked-tokenizer", problem, "Put its tokenizer beside it, and pack the text with that")
        else:
            guard.warn(f"{model} has no tokenizer, so the data's is taken for its own.")
        return
    require_tokenizer(folder, its_own, data, packed_with)
