"""In-context learning as inference over a latent concept, on a GINC-style language (Xie et al., 2022).

A document follows one of five hidden Markov models. A state is an entity and a property, and emits one of 50 tokens.
Entities change rarely, and alike under all concepts; a concept sends each property on to one of its three favourites.
Property 0 emits the delimiter, after which the state is drawn afresh, so a prompt of short examples has an exact
posterior.

python examples/ginc.py [PLOT]
"""

import string
import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from batchicl import AutoBatchICL
from batchicl.aggregators import MeanAggregator
from batchicl.studies.baselines import Prompt

CONCEPTS, ENTITIES, PROPERTIES = 5, 10, 10
TOKENS = ["\n\n", *string.ascii_letters[:49]]
EXAMPLE_TOKENS, COUNTS = 2, (1, 2, 4, 8, 16)
STEPS, BATCH_TOKENS = 1500, 900
# On long documents alone, it stays poor at the first few positions, which are all that a 1-shot prompt uses.
DOCUMENT_TOKENS = (6, 6, 56)


class Language:
    def __init__(self, chance: np.random.Generator) -> None:
        self.chance = chance
        emitted = chance.permutation(np.arange(ENTITIES * (PROPERTIES - 1)) % (len(TOKENS) - 1) + 1)
        self.emitted = np.pad(emitted.reshape(ENTITIES, -1), ((0, 0), (1, 0))).ravel()  # [states]
        self.start = (self.emitted > 0) / (self.emitted > 0).sum()
        entities = 0.9 * np.eye(ENTITIES) + 0.1 * chance.dirichlet(np.ones(ENTITIES), ENTITIES)
        properties = np.full((CONCEPTS, PROPERTIES, PROPERTIES), 0.05 / (PROPERTIES - 1))
        properties[..., 0] = 0.25
        for concept in properties:
            favourites = 1 + chance.choice(PROPERTIES - 1, 3, replace=False)
            concept[np.arange(1, PROPERTIES), chance.choice(favourites, PROPERTIES - 1)] += 0.7
        self.moves = np.stack([np.kron(entities, concept) for concept in properties])  # [concepts, states, states]
        self.moves[:, self.emitted == 0] = self.start

    def sample(self, concepts: np.ndarray, length: int) -> np.ndarray:
        """Tokens [len(concepts), length]."""
        chances, states = np.tile(self.start, (len(concepts), 1)), []
        for _ in range(length):
            states.append((chances.cumsum(1) > self.chance.random((len(concepts), 1))).argmax(1))
            chances = self.moves[concepts, states[-1]]
        return self.emitted[np.stack(states, 1)]

    def examples(self, concept: int, count: int) -> np.ndarray:
        """[count, tokens] with no delimiter. The last token is the label."""
        drawn = self.sample(np.full(8 * count + 20, concept), EXAMPLE_TOKENS)
        return drawn[drawn.all(1)][:count]

    def likelihoods(self, tokens: np.ndarray) -> np.ndarray:
        """[concepts, vocabulary] The probability of these tokens and then each next one, by the forward algorithm."""
        forward = np.tile(self.start, (CONCEPTS, 1))
        for token in tokens:
            forward = np.einsum("cs,cst->ct", forward * (self.emitted == token), self.moves)
        return forward @ np.eye(len(TOKENS))[self.emitted]

    def exact_bayes(self, examples: np.ndarray, query: np.ndarray) -> int:
        posterior = np.prod([self.likelihoods(example[:-1])[:, example[-1]] for example in examples], 0)
        return 1 + int((posterior @ self.likelihoods(query))[1:].argmax())


def trained_model(language: Language) -> AutoBatchICL:
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    shape = {"n_positions": 128, "n_embd": 64, "n_inner": 128, "n_layer": 3, "n_head": 4, "activation_function": "gelu"}
    lm = GPT2LMHeadModel(GPT2Config(vocab_size=len(TOKENS), bos_token_id=0, eos_token_id=0, **shape, **no_dropout))
    optimizer = torch.optim.AdamW(lm.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS, pct_start=0.1)
    for length in DOCUMENT_TOKENS * (STEPS // len(DOCUMENT_TOKENS)):
        batch = torch.from_numpy(
            language.sample(language.chance.integers(CONCEPTS, size=BATCH_TOKENS // length), length)
        )
        torch.nn.functional.cross_entropy(lm(batch).logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    # A label is never the delimiter. Exact Bayes knows that, so the LM is told too.
    lm.lm_head.register_forward_hook(lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(0), -30))
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="a"))
    tokenizer.normalizer = normalizers.Replace(" ", "")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n\n|."), "isolated")
    return AutoBatchICL(lm.eval(), PreTrainedTokenizerFast(tokenizer_object=tokenizer), progress=False)


def accuracies(draws: int = 20, queries: int = 20) -> dict[str, np.ndarray]:
    """For each method, the percentage of right labels at each of COUNTS examples."""
    language = Language(np.random.default_rng(0))
    model = trained_model(language)
    methods = {"plain prompt": Prompt(), "mean": MeanAggregator(last_tokens=1), "bayes": "bayes"}
    right = {name: np.zeros(len(COUNTS)) for name in ("exact Bayes", *methods)}
    for draw in range(draws):
        pool, test = (language.examples(draw % CONCEPTS, count) for count in (max(COUNTS), queries))
        for index, count in enumerate(COUNTS):
            examples = pool[:count]
            right["exact Bayes"][index] += sum(language.exact_bayes(examples, row[:-1]) == row[-1] for row in test)
            for name, method in methods.items():
                fitted = model.with_aggregator(method).fit(
                    *_written(examples), kind="generation", instruction="", template="{text} {label}"
                )
                texts, labels = _written(test)
                right[name][index] += np.sum(np.array(fitted.generate(texts, max_new_tokens=1)) == labels)
    return {name: 100 * total / (draws * queries) for name, total in right.items()}


def _written(rows: np.ndarray) -> tuple[list[str], list[str]]:
    return ["".join(TOKENS[token] for token in row[:-1]) for row in rows], [TOKENS[row[-1]] for row in rows]


def main(plot: str = "ginc.png") -> dict[str, np.ndarray]:
    figure, results = Figure(figsize=(7, 4.2), layout="constrained"), accuracies()
    axes = figure.subplots()
    for name, values in results.items():
        axes.plot(COUNTS, values, "k--" if name == "exact Bayes" else ".-", label=name)
        print(f"{name:>12}:", *(f"{value:5.1f}" for value in values))
    axes.set(xlabel="examples", ylabel="accuracy (%)", xticks=COUNTS, ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=120)
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
