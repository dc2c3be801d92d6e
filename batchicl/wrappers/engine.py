"""A model and its tokenizer, with the choice of route. It outlives any one task."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from batchicl.options import ENCODER_TASKS, MULTILINGUAL_ENCODER, MULTILINGUAL_REVISION, check_route
from batchicl.task.template import Fields
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.hashing import digest_of
from batchicl.utils.location import Location
from batchicl.wrappers.chat import knows_its_template
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder
from batchicl.wrappers.model.identity import find_origin
from batchicl.wrappers.model.induction import induction_scores
from batchicl.wrappers.routes import rules, trials
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.route import CachedRoute, PlainRoute, Route
from batchicl.wrappers.text.tokenizer import TextTokenizer

# Raise it when prompts, latents or the reader's features change.
FEATURES_VERSION = 3

_ROUTES: dict[str, Callable[[Backbone], Route]] = {"packed": PackedRoute, "cached": CachedRoute, "plain": PlainRoute}
_RULES = {"packed": rules.why_not_packed, "cached": rules.why_not_cached}  # fastest first


class Engine:
    def __init__(
        self,
        backbone: Backbone,
        tokenizer: Any,
        route: str = "auto",
        chat: bool | None = None,
        progress: bool = True,
    ) -> None:
        check_route(route)
        self.backbone = backbone
        self.progress = progress
        self.tokenizer = TextTokenizer(tokenizer)
        if chat and not self.tokenizer.has_chat_template:
            raise ValueError("chat=True, but the tokenizer has no chat template.")
        self._chat = chat
        self.warnings_given: set[str] = set()
        self._wanted = route
        self.has_base_tokenizer = False
        """Whether the tokenizer is known to be the one that comes with the base model."""
        self.suggested_dtype: torch.dtype | None = None
        self.encoder: SentenceEncoder | None = None
        self.default_encoder: Location | None = None
        self.disk_cache = DiskCache()

    def _copy(self, **changes: Any) -> "Engine":
        other = copy.copy(self)
        for derived in ("with_default_encoder", "for_other_languages", "without_encoder", "with_plain_prompts"):
            vars(other).pop(derived, None)
        vars(other).update(changes)
        return other

    def without_adapter(self) -> "Engine":
        return self._copy(backbone=self.backbone.without_adapter())

    @cached_property
    def with_plain_prompts(self) -> "Engine":
        """Itself, if the caller or a save has said whether prompts are chats."""
        return self._copy(_chat=False, chat=False) if self._chat is None and self.tokenizer.has_chat_template else self

    @cached_property
    def without_encoder(self) -> "Engine":
        return self._copy(encoder=None)

    @cached_property
    def with_default_encoder(self) -> "Engine":
        """Itself, if it has none."""
        if self.default_encoder is None:
            return self
        try:
            return self._copy(encoder=SentenceEncoder(self.default_encoder.resolve(), self.backbone.device))
        except OSError as error:
            raise OSError(
                f"batchicl uses {self.default_encoder} {ENCODER_TASKS}, and to distil. {error} Run "
                "this once online, or do without it: pass encoder=False to from_pretrained, or --encoder none."
            ) from error

    @cached_property
    def for_other_languages(self) -> "Engine":
        """The engine with the multilingual encoder as its default, unless the caller chose an encoder or none."""
        if self.default_encoder is None or self.is_multilingual:
            return self
        self.warn_once(f"For the other languages, the reader consults {MULTILINGUAL_ENCODER} (470 MB).")
        try:
            location = self.default_encoder.other(MULTILINGUAL_ENCODER, MULTILINGUAL_REVISION)
            encoder = SentenceEncoder(location, self.backbone.device)
        except (OSError, ValueError) as error:
            self.warn_once(f"Going on without the multilingual encoder, which cannot be loaded. {error}")
            return self
        other = self._copy(default_encoder=location, encoder=encoder)
        other.with_default_encoder = other
        return other

    @property
    def is_multilingual(self) -> bool:
        """Whether its default encoder is the multilingual one, as after loading a save that used it."""
        return self.default_encoder is not None and self.default_encoder.name == MULTILINGUAL_ENCODER

    @cached_property
    def origin(self) -> Location:
        """Of the base model. Whoever loaded it sets this, which saves the search."""
        return find_origin(self.backbone.base, self.tokenizer.original)

    @cached_property
    def chat(self) -> bool:
        """Whether prompts are chats. Decided on first use, so that bad input is refused before the LM runs."""
        if self._chat is not None:
            return self._chat
        return self.tokenizer.has_chat_template and knows_its_template(self.backbone, self.tokenizer)

    @property
    def settings(self) -> dict[str, Any]:
        return self.backbone.settings | {"route": self._wanted, "chat": self.chat}

    @property
    def is_chat_stated(self) -> bool:
        return self._chat is not None

    def identity(self) -> dict[str, Any]:
        """All about the LM that results depend on, by names that the user knows."""
        config = self.backbone.config
        return {
            "the dtype": self.backbone.dtype_name,
            "the model": identity.lm_fingerprint(self.backbone),
            "the tokenizer": self.tokenizer.digest(),
            "the chat template": self.chat and digest_of(self.tokenizer.original.chat_template),
            "the encoder": self.encoder and self.encoder.fingerprint(),
            # Under SDPA, transformers leaves soft-capping out.
            "the attention kernel": getattr(config, "attn_logit_softcapping", None) and config._attn_implementation,
            "the reader's version": FEATURES_VERSION,
        }

    def trials(self) -> dict[str, Any]:
        """What the trials of the routes found, which a save keeps."""
        segmented = self.choice[0] == "packed" and self.segmented
        return {"choice": self.choice, "why_not_parallel": self.why_not_parallel, "segmented": segmented}

    def take_trials(self, choice: tuple[str, str], why_not_parallel: str | None, segmented: bool) -> None:
        if choice[0] in _ROUTES:
            self.choice = choice
            self.why_not_parallel = why_not_parallel
            self.segmented = segmented

    def about(self) -> dict[str, Any]:
        """How the LM runs, for a report."""
        backbone = self.backbone
        where = {
            "model": backbone.base.config.name_or_path,
            "dtype": f"torch.{backbone.dtype_name}",
            "device": backbone.device.type,
        }
        where["encoder"] = self.encoder and self.encoder.origin.name
        if default := self.default_encoder:
            where["encoder"] = f"{default}, {ENCODER_TASKS}"
        chat = self.chat and (self.is_chat_stated or "except for the reader")
        return where | {"route": self.choice[0], "chat": chat, "window": backbone.window}

    def encoder_for(self, texts: Sequence[Fields]) -> SentenceEncoder | None:
        """Its own or the default one, if that can read these texts."""
        encoder = self.encoder or self.with_default_encoder.encoder
        return encoder if encoder and encoder.can_read(texts) else None

    def induction_scores(self, seed: int) -> Tensor:
        return induction_scores(self.backbone, seed)

    def warn_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self.warnings_given:
            self.warnings_given.add(topic or message)
            warnings.warn(message, stacklevel=3)

    @cached_property
    def choice(self) -> tuple[str, str]:
        """The route's name and the reason for it. Made on first use, so that bad input is refused before it."""
        trials.check_causal(self.backbone)
        if self._wanted != "auto":
            if self._wanted != "plain" and (reason := self._why_not(self._wanted)):
                raise ValueError(f"route={self._wanted!r} cannot serve this model: {reason}.")
            return self._wanted, "requested"
        refusals: list[str] = []
        for name in _RULES:
            reason = self._why_not(name)
            if reason is None:
                return name, "; ".join(refusals) or "the fastest route passed its rules and its trial"
            refusals.append(f"not {name}: {reason}")
        return "plain", "; ".join(refusals)

    @cached_property
    def why_not_parallel(self) -> str | None:
        """The context needs what the packed route needs, whichever route runs it."""
        if rules.rope_switch(self.backbone.config):
            return "LongRoPE turns positions by the length of the prompt"
        return None if self.choice[0] == "packed" else self._why_not("packed")

    @cached_property
    def segmented(self) -> bool:
        """Whether the packed route can compute this model's attention in segments."""
        if self.backbone.device.type != "cpu" or self.backbone.config._attn_implementation != "sdpa":
            return False
        return trials.why_route_fails(self.backbone, PackedRoute(self.backbone, segmented=True)) is None

    def new_route(self) -> Route:
        name = self.choice[0]
        return PackedRoute(self.backbone, self.segmented) if name == "packed" else _ROUTES[name](self.backbone)

    def locate_post_attention(self) -> None:
        if self.backbone.post_attention_modules is None:
            self.backbone.post_attention_modules = trials.find_post_attention(self.backbone)

    def _why_not(self, name: str) -> str | None:
        return _RULES[name](self.backbone) or trials.why_route_fails(self.backbone, _ROUTES[name](self.backbone))
