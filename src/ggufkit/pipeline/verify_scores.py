"""Verifying a reranker's scores against its checkpoint."""

from ggufkit.convert.reranker import find_reranker
from ggufkit.families import family_of_config
from ggufkit.format.model import Model
from ggufkit.runtime.checks import Check
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.verify.scores import SCORES, pair_encoder, score_check
from ggufkit.vocab.options import TOKENIZER_FILES
from ggufkit.vocab.readers.detect import read_source


def check_scores(model: Model, original: Model, checkpoint: Checkpoint, threads: int) -> Check:
    """`original` is the checkpoint as it would be converted."""
    if model.purpose != original.purpose:
        kinds = f"{model.purpose} and {original.purpose}"
        return Check(SCORES, "failed", f"the file and the source are different kinds of model: {kinds}")
    reranker = find_reranker(checkpoint, *family_of_config(checkpoint.config), Reporter())
    assert reranker
    with checkpoint.tokenizer_folder(TOKENIZER_FILES) as folder:
        encode = pair_encoder(read_source(folder), original)
    return score_check(model, reranker.scoring, encode, *checkpoint.reference_folders(), threads)
