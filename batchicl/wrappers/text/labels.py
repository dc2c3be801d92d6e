"""Scoring whole labels, with their common prefixes run once."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from batchicl.utils.tensors import placed
from batchicl.wrappers.text.tokenizer import Tokens


class LabelTrie:
    """The tokens to run after a prompt so that every label can be scored.

    A node is a proper prefix of a label. Node 0, the empty prefix, is the prompt's last token.
    """

    def __init__(self, labels: Sequence[Tokens]) -> None:
        self.labels = list(labels)
        self._nodes = sorted({label[:length] for label in labels for length in range(len(label))})
        self.tokens: Tokens = tuple(node[-1] for node in self._nodes[1:])
        self.depths = [len(node) for node in self._nodes[1:]]
        self.longest = max(map(len, labels))
        self.vocabulary = sorted({token for label in labels for token in label})
        index_of = {node: index for index, node in enumerate(self._nodes)}
        # [labels, longest, 3]: for each token of a label, the node that predicts it, the token, and 0 for padding.
        self._steps = torch.tensor(
            [
                [(index_of[label[:i]], label[i], 1) if i < len(label) else (0, 0, 0) for i in range(self.longest)]
                for label in labels
            ]
        )

    @cached_property
    def branch_ends(self) -> list[int]:
        """For each token, the index one past its last descendant. Sorting puts descendants right after a node."""
        nodes = self._nodes[1:]
        return [bisect_left(nodes, (*node[:-1], node[-1] + 1)) for node in nodes]

    @cached_property
    def chains(self) -> list[tuple["LabelTrie", list[int]]]:
        """Unbranched tries that cover the labels, each with its labels' indices, for routes without a tree mask."""
        parents = {node[:-1] for node in self._nodes[1:]}
        leaves = [node for node in self._nodes if node not in parents]
        members: dict[Tokens, list[int]] = {}
        for index, label in enumerate(self.labels):
            leaf = next(leaf for leaf in leaves if leaf[: len(label) - 1] == label[:-1])
            members.setdefault(leaf, []).append(index)
        return [(LabelTrie([self.labels[index] for index in indices]), indices) for indices in members.values()]

    def score(self, logits: Tensor) -> Tensor:
        """Sum log-probabilities, from [rows, nodes, vocabulary] to [rows, labels]. A mean would favour long labels."""
        node, token, real = placed(self._steps, logits.device).unbind(-1)
        return torch.where(real.bool(), logits.float().log_softmax(-1)[:, node, token], 0).sum(-1)


class CueScores:
    """Scores for labels from the prediction at the cue alone, so that their cost does not grow with the labels."""

    def __init__(self, labels: Sequence[Tokens]) -> None:
        vocabulary = sorted({token for label in labels for token in label})
        column = {token: index for index, token in enumerate(vocabulary)}
        self.trie = LabelTrie([(token,) for token in vocabulary])
        self._mixture = torch.zeros(len(vocabulary), 2, len(labels))
        for index, label in enumerate(labels):
            self._mixture[column[label[0]], 0, index] = 1
            for token in label:
                self._mixture[column[token], 1, index] += 1 / len(label)

    def of_labels(self, token_scores: Tensor) -> Tensor:
        """[..., tokens] to [..., 2, labels]: a label's first token, and the mean over its tokens."""
        mixture = placed(self._mixture.to(token_scores.dtype), token_scores.device)
        return torch.einsum("...t,tkl->...kl", token_scores.clamp_min(-1e4), mixture)
