"""SentencePiece scores that make llama.cpp merge as a list of merges does.

llama.cpp joins the adjacent pair whose concatenation scores highest, and never reads merges. Whenever
two neighbours spell a piece, they have been built just as in that piece on its own. So the merge that
finishes a piece on its own is the only one that ever makes it, and its rank is the piece's score.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

UNREACHABLE = -1e9
_NO_MERGE = 1 << 40


def merge_scores(pieces: Iterable[str], merges: Sequence[Sequence[str]]) -> tuple[dict[str, float], set[str]]:
    """The score of each piece that the merges build, and the stuck pieces.

    A stuck piece ends as two symbols with no merge between them: llama.cpp alone would build it.
    """
    rank_of = {(left, right): rank for rank, (left, right) in enumerate(merges)}.get
    scores: dict[str, float] = {}
    stuck = set()
    for piece in pieces:
        symbols, rank = list(piece), 0
        ranks = [rank_of(pair, _NO_MERGE) for pair in pairwise(piece)]
        while ranks and (rank := min(ranks)) != _NO_MERGE:
            at = ranks.index(rank)
            joined = symbols[at] = symbols[at] + symbols.pop(at + 1)
            del ranks[at]
            if at:
                ranks[at - 1] = rank_of((symbols[at - 1], joined), _NO_MERGE)
            if at < len(ranks):
                ranks[at] = rank_of((joined, symbols[at + 1]), _NO_MERGE)
        if len(symbols) == 2:
            stuck.add(piece)
        elif len(symbols) == 1 and len(piece) > 1:
            scores[piece] = -rank
    return scores, stuck
