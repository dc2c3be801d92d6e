"""The tokens of labels and answers, and how labels are scored."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from batchicl.utils.tensors import to_device
from batchicl.wrappers.text.layout import DocumentLayout
from batchicl.wrappers.text.tokenizer import TextTokenizer, Tokens, common_prefix

# A task without labels uses these answers to learn how the tokenizer joins an answer to the cue.
_STAND_IN_ANSWERS = ("a", "The")
# Log-probabilities are raised to this floor, since minus infinity times a weight of zero would be NaN. Any value far
# below a real log-probability would do.
_LOWEST_SCORE = -1e4


class AnswerTokens:
    """This class tokenises answers as they stand in an example: after the cue, not alone.

    Attributes:
        labels: The tokens that are scored for each label. If one label starts another, all end with a terminator.
        unterminated: The tokens of each label, never with a terminator.
        terminator: The token that marks the end of an answer.
        shared_start: The text of the tokens that all labels start with, which count as part of the prompt.
    """

    def __init__(self, tokenizer: TextTokenizer, layout: DocumentLayout, wordings: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._layout = layout
        self._cue = layout.cue(("text",) * len(layout.template.fields)) + layout.after_cue
        answers = wordings or _STAND_IN_ANSWERS
        wholes = self._after_cue(answers)
        # Tokens that all labels start with, such as the space before a digit, join the prompt: its last token,
        # where latents are read and written, is then the one that decides.
        self._start = min(len(common_prefix(wholes)), min(map(len, wholes)) - 1)
        cue_text = tokenizer.decode(tokenizer.encode([self._cue])[0])
        start_text = tokenizer.decode(wholes[0][: self._start])
        self.shared_start = start_text[len(cue_text) :]
        # The anchor is an answer that `encode_prompts` appends to a prompt, and then removes from its tokens.
        self._anchor = layout.gap + answers[0]
        self._anchor_tokens = wholes[0][self._start :]
        if not wordings and len(start_text) < len(cue_text):
            # The cue's end merges with an answer. Labels then include that end, but generation must not repeat it.
            self._anchor = ""
            self._anchor_tokens = ()
        self.labels: list[Tokens] = self._label_tokens(wordings, wholes) if wordings else []
        self.unterminated = [whole[self._start :] for whole in wholes]
        self.terminator = self._terminated(answers[:1], wholes[:1])[0][-1]

    def encode_prompts(self, prompts: Sequence[str]) -> list[Tokens]:
        """Return each prompt's tokens as they are when an answer follows."""
        encoded = self._tokenizer.encode([prompt + self._anchor for prompt in prompts])
        for row, whole in enumerate(encoded):
            end = len(whole) - len(self._anchor_tokens)
            merged = whole[end:] != self._anchor_tokens  # the query's last characters joined the answer's first
            encoded[row] = self._tokenizer.encode([prompts[row]])[0] if merged else whole[:end]
        return encoded

    def first_tokens(self, answers: Sequence[str]) -> list[int]:
        """Return the first token that generation should give for each answer."""
        return [whole[min(self._start, len(whole) - 1)] for whole in self._after_cue(answers)]

    def ended(self, answers: Sequence[str]) -> list[Tokens]:
        """Return the tokens that generation should give for each answer, with the one that ends it."""
        return [whole[self._start :] for whole in self._terminated(answers, self._after_cue(answers))]

    def _after_cue(self, answers: Sequence[str], closing: str = "") -> list[Tokens]:
        """Return the tokens of a stand-in cue followed by each answer."""
        return self._tokenizer.encode([self._cue + self._layout.gap + answer + closing for answer in answers])

    def _terminated(self, answers: Sequence[str], wholes: Sequence[Tokens]) -> list[Tokens]:
        """Return each answer's tokens, up to and including the first one that marks its end."""
        closed = self._after_cue(answers, self._layout.closing + "A")
        return [tokens[: len(common_prefix([whole, tokens])) + 1] for whole, tokens in zip(wholes, closed, strict=True)]

    def _label_tokens(self, wordings: Sequence[str], wholes: list[Tokens]) -> list[Tokens]:
        """Return the tokens to score for each label. Raise if the tokenizer cannot tell the labels apart."""
        unlabelled = self._after_cue([""])[0]
        for wording, whole in zip(wordings, wholes, strict=True):
            if whole == unlabelled:
                raise ValueError(f"The tokenizer has no tokens for the label {wording!r}. Reword it with label_names.")
        if _nested_pair(wholes):
            # "refund" would always beat "refund status". All labels get the terminator, so that none alone pays for it.
            wholes = self._terminated(wordings, wholes)
        if pair := _nested_pair(wholes):
            first, second = (wordings[index] for index in pair)
            raise ValueError(
                f"The tokenizer cannot tell the labels {first!r} and {second!r} apart. Reword them with label_names."
            )
        return [whole[self._start :] for whole in wholes]


def _nested_pair(sequences: Sequence[Tokens]) -> tuple[int, int] | None:
    """Find indices (a, b) such that sequence a is a prefix of sequence b, or equal to it."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    for a, b in pairwise(order):
        if sequences[b][: len(sequences[a])] == sequences[a]:
            return a, b
    return None


class LabelTrie:
    """A label trie holds the tokens to run after a prompt so that every label can be scored.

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
        # A step holds the node that predicts one token of a label, the token, and a flag that is 0 for padding.
        steps = []
        for label in labels:
            real_steps = [(index_of[label[:at]], token, 1) for at, token in enumerate(label)]
            steps.append(real_steps + [(0, 0, 0)] * (self.longest - len(label)))
        self._steps = torch.tensor(steps)  # [labels, longest, 3]

    @cached_property
    def branch_ends(self) -> list[int]:
        """Each token's branch ends one past its last descendant. Sorting puts descendants right after a node."""
        nodes = self._nodes[1:]
        return [bisect_left(nodes, (*node[:-1], node[-1] + 1)) for node in nodes]

    @cached_property
    def chains(self) -> list[tuple["LabelTrie", list[int]]]:
        """These unbranched tries, each with its labels' indices, cover the labels for routes with no tree mask."""
        parents = {node[:-1] for node in self._nodes[1:]}
        leaves = [node for node in self._nodes if node not in parents]
        members: dict[Tokens, list[int]] = {}
        for index, label in enumerate(self.labels):
            leaf = next(leaf for leaf in leaves if leaf[: len(label) - 1] == label[:-1])
            members.setdefault(leaf, []).append(index)
        return [(LabelTrie([self.labels[index] for index in indices]), indices) for indices in members.values()]

    def score(self, logits: Tensor) -> Tensor:
        """Sum log-probabilities, from [rows, nodes, vocabulary] to [rows, labels]. A mean would favour long labels."""
        node, token, is_real = to_device(self._steps, logits.device).unbind(-1)
        token_scores = logits.float().log_softmax(-1)[:, node, token]
        return torch.where(is_real.bool(), token_scores, 0).sum(-1)


class CueScores:
    """This class scores labels from the prediction at the cue alone, so that the cost does not grow with the labels."""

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
        """Turn scores [..., tokens] into [..., 2, labels]: that of a label's first token, and its tokens' mean."""
        mixture = to_device(self._mixture.to(token_scores.dtype), token_scores.device)
        return torch.einsum("...t,tkl->...kl", token_scores.clamp_min(_LOWEST_SCORE), mixture)
