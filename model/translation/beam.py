"""Batched beam search. Shapes as in network.py."""

import math

import torch
from torch import Tensor

from heedful.model.translation.network import Network
from heedful.model.translation.vocabulary import END, PAD, START

# Hypotheses are ranked by log probability / (length + LENGTH_OFFSET). The plain sum would favour short ones, and the
# plain mean would pad out a one-word translation with likely words.
LENGTH_OFFSET = 5


def longest_translation(source_tokens: int) -> int:
    """Where a hypothesis that runs in circles is stopped. It depends on its own sentence alone."""
    return 3 * source_tokens + 10


def beam_search(network: Network, source: Tensor, width: int) -> list[list[list[int]]]:
    """For each row of `source` [B, S], up to `width` translations without END, the best first.

    A step reads one token a hypothesis: the rest is in the GRUs' states. An ended hypothesis keeps its place in the
    beam until a better one takes it, and a sentence leaves the batch once all of its hypotheses have ended.
    """
    memories, carried = network.encode(source), None
    limits = source.new_tensor([longest_translation(tokens) for tokens in (source != PAD).sum(1).tolist()])
    rows = torch.arange(len(source), device=source.device)  # the sentences still in the batch
    tokens = source.new_full((len(source), 1, 1), START)  # [B, K, steps + 1], with K = 1 at first
    scores = torch.zeros(len(source), 1, device=source.device)  # [B, K], sums of log probabilities
    lengths = torch.zeros_like(scores)
    results: list[list[list[int]]] = [[] for _ in source]

    while len(rows):
        sentences, beams, step = tokens.shape
        logits, carried, _ = network.decode(tokens[..., -1].reshape(-1, 1), memories, carried)
        log_probs = logits.view(sentences, beams, -1).float().log_softmax(-1)
        log_probs[..., : END + (step == 1)] = -math.inf  # no special token, and no empty translation
        gains, choices = log_probs.topk(min(width, log_probs.shape[-1]))

        # A hypothesis that has ended, or must end now, has one continuation: END.
        ended = tokens[..., -1] == END
        closed = (ended | (step > limits[:, None]))[..., None]
        closing = torch.full_like(gains, -math.inf)
        closing[..., 0] = log_probs[..., END].masked_fill(ended, 0)
        totals = scores[..., None] + torch.where(closed, closing, gains)
        lengths = lengths + ~ended

        best = (totals / (lengths[..., None] + LENGTH_OFFSET)).flatten(1).topk(gains.shape[-1]).indices
        sentence, parent = torch.arange(sentences, device=source.device)[:, None], best // gains.shape[-1]
        scores, lengths = totals.flatten(1)[sentence, best], lengths[sentence, parent]
        chosen = choices.masked_fill(closed, END).flatten(1)[sentence, best].masked_fill(scores.isinf(), END)
        tokens = torch.cat([tokens[sentence, parent], chosen[..., None]], -1)
        carried = carried.unflatten(1, (sentences, beams))[:, sentence, parent]

        done = (chosen == END).all(1)
        if done.any():
            for row, beam, sums in zip(rows[done].tolist(), tokens[done].tolist(), scores[done].tolist(), strict=True):
                results[row] = [
                    path[1 : path.index(END)] for path, total in zip(beam, sums, strict=True) if total != -math.inf
                ]
            live = (~done).nonzero()[:, 0]
            rows, limits, tokens, scores, lengths = (each[live] for each in (rows, limits, tokens, scores, lengths))
            memories, carried = [memory.select(live) for memory in memories], carried[:, live]
        carried = carried.flatten(1, 2).contiguous()
    return results
