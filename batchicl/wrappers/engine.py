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
from batchicl.wrappers.model.induction import induction_scores
from batchicl.wrappers.model.loading import Loaded
from batchicl.wrappers.model.origin import find_origin
from batchicl.wrappers.routes import rules, trials
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.route import CachedRoute, PlainRoute, Route
from batchicl.wrappers.text.tokenizer import TextTokenizer

# Saves and caches of features are void under another version. Raise it when prompts, latents or the reader's features
# change.
FEATURES_VERSION = 3

_ROUTES: dict[str, Callable[[Backbone], Route]] = {"packed": PackedRoute, "cached": CachedRoute, "plain": PlainRoute}
_RULES = {"packed": rules.why_not_packed, "cached": rules.why_not_cached}  # fastest first
_TRIAL_RESULTS = ("choice", "why_not_parallel", "segmented", "passes_int8_trial")
_VARIANTS = ("with_default_encoder", "for_other_languages", "without_encoder", "with_plain_prompts", "_in_int8")


class Engine:
    """An engine holds an LM with its tokenizer and sentence encoder, and chooses the route that runs it.

    Its variants, such as `without_encoder`, are shallow copies that share the LM.
    """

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
        """This is true if the tokenizer is known to be the one that comes with the base model."""
        self.suggested_dtype: torch.dtype | None = None
        """This is the LM's dtype if it was chosen to suit the hardware."""
        self.offers_int8 = False
        """If true, an aggregator that tolerates int8 runs in it, as long as that suits the model and the device."""
        self.model_kwargs: dict[str, Any] = {}
        """The LM was loaded with these keywords for transformers, as far as that is known."""
        self.encoder: SentenceEncoder | None = None
        self.default_encoder: Location | None = None
        """The encoder at this location is loaded only once a task needs it."""
        self.disk_cache = DiskCache()

    def take_loading_record(self, loaded: Loaded) -> None:
        """Remember where the LM came from and how it was loaded, which a save needs to load it again."""
        self.origin = loaded.origin
        self.suggested_dtype = loaded.suggested_dtype
        self.has_base_tokenizer = loaded.has_base_tokenizer
        self.model_kwargs = loaded.model_kwargs or {}

    def _copy(self, **changes: Any) -> "Engine":
        """Return a shallow copy with changed attributes. It drops the cached variants, which lack the changes."""
        other = copy.copy(self)
        for derived in _VARIANTS:
            vars(other).pop(derived, None)
        vars(other).update(changes)
        return other

    def with_encoder(self, encoder: SentenceEncoder | None) -> "Engine":
        """Return an engine that consults another sentence encoder."""
        return self._copy(encoder=encoder)

    def on_twin(self, lm: Any, route: str, progress: bool, chat: bool | None = None) -> "Engine":
        """Return an engine for a twin of this LM, with the same tokenizer and encoders. `chat` states that setting."""
        settings = self.backbone.settings
        backbone = Backbone(lm, settings["blocks"], settings["batch_tokens"])
        other = self._copy(backbone=backbone, _wanted=route, progress=progress, warnings_given=set(self.warnings_given))
        other.offers_int8 = False  # a twin is for training, which is exact
        if chat is not None:
            other._chat = other.chat = chat
        for trial_result in _TRIAL_RESULTS:  # they hold for one LM and route
            vars(other).pop(trial_result, None)
        return other

    def without_adapter(self) -> "Engine":
        """Return an engine that runs the same LM with its adapter switched off."""
        return self._copy(backbone=self.backbone.without_adapter())

    @property
    def exact(self) -> "Engine":
        """This new variant never runs in int8, unless the model was loaded in it."""
        return self._copy(backbone=self.backbone.exact, offers_int8=False)

    @property
    def in_int8_if_offered(self) -> "Engine":
        """This variant runs the blocks' products in int8. Where that is not on offer or does not suit, it is `self`."""
        is_suited = self.offers_int8 and rules.suits_int8(self.backbone) and self.passes_int8_trial
        return self._in_int8 if is_suited else self

    @cached_property
    def _in_int8(self) -> "Engine":
        return self._copy(backbone=self.backbone.in_int8())

    @cached_property
    def passes_int8_trial(self) -> bool:
        """This is true if int8 keeps the model's latents close, and its queries apart. A save that used int8 sets it.

        Only in segments is a query's attention rounded alike in any batch, and int8 would magnify any difference.
        """
        return self.choice[0] == "packed" and self.segmented and trials.keeps_close_in_int8(self.backbone)

    @cached_property
    def with_plain_prompts(self) -> "Engine":
        """This variant writes prompts as documents, unless the caller or a save has said whether they are chats."""
        if self.is_chat_stated or not self.tokenizer.has_chat_template:
            return self
        return self._copy(_chat=False, chat=False)

    @cached_property
    def without_encoder(self) -> "Engine":
        """This variant has no sentence encoder."""
        return self._copy(encoder=None)

    @cached_property
    def with_default_encoder(self) -> "Engine":
        """This variant has the default encoder loaded. It is the engine itself if there is no default encoder."""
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
        """This variant has the multilingual encoder as its default, unless the caller chose an encoder or none."""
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
        """This is true if the default encoder is the multilingual one, as after loading a save that used it."""
        return self.default_encoder is not None and self.default_encoder.name == MULTILINGUAL_ENCODER

    @cached_property
    def origin(self) -> Location:
        """The base model came from this location. A loader that knows it sets it, which spares the search."""
        return find_origin(self.backbone.base, self.tokenizer.original)

    @cached_property
    def chat(self) -> bool:
        """This is true if prompts are chats. It is decided on first use, so bad input is refused before the LM runs."""
        if self._chat is not None:
            return self._chat
        return self.tokenizer.has_chat_template and knows_its_template(self.backbone.exact, self.tokenizer)

    @property
    def settings(self) -> dict[str, Any]:
        """These options make an engine that runs the same way, and a save keeps them."""
        return self.backbone.settings | {"route": self._wanted, "chat": self.chat}

    @property
    def is_chat_stated(self) -> bool:
        """This is true if the caller or a save has said whether prompts are chats."""
        return self._chat is not None

    def identity(self) -> dict[str, Any]:
        """Return everything about the LM that results depend on, under names that a message can show to the user."""
        config = self.backbone.config
        chat_template = digest_of(self.tokenizer.original.chat_template) if self.chat else self.chat
        # Under SDPA, transformers leaves soft-capping out, so the kernel matters only to a model that has it.
        soft_cap = getattr(config, "attn_logit_softcapping", None)
        return {
            "the dtype": self.backbone.dtype_name,
            "the model": identity.lm_fingerprint(self.backbone),
            "the tokenizer": self.tokenizer.digest(),
            "the chat template": chat_template,
            "the encoder": self.encoder.fingerprint() if self.encoder else None,
            "the attention kernel": config._attn_implementation if soft_cap else soft_cap,
            "the reader's version": FEATURES_VERSION,
        }

    def trials(self) -> dict[str, Any]:
        """Return what the trials of the routes found, for a save to keep."""
        segmented = self.choice[0] == "packed" and self.segmented
        return {"choice": self.choice, "why_not_parallel": self.why_not_parallel, "segmented": segmented}

    def take_trials(self, choice: tuple[str, str], why_not_parallel: str | None, segmented: bool) -> None:
        """Adopt the findings of `trials` from a save, so that the trials need not run again."""
        if choice[0] in _ROUTES:
            self.choice = choice
            self.why_not_parallel = why_not_parallel
            self.segmented = segmented

    def about(self) -> dict[str, Any]:
        """Describe how the LM runs, for a report."""
        backbone = self.backbone
        encoder = self.encoder.origin.name if self.encoder else None
        if self.default_encoder:
            encoder = f"{self.default_encoder}, {ENCODER_TASKS}"
        chat: bool | str = self.chat
        if chat and not self.is_chat_stated:
            chat = "except for the reader"
        for_reader = "" if self.in_int8_if_offered is self else ", and int8 for the reader"
        return {
            "model": backbone.base.config.name_or_path,
            "dtype": f"torch.{backbone.dtype_name}{for_reader}",
            "device": backbone.device.type,
            "encoder": encoder,
            "route": self.choice[0],
            "chat": chat,
            "window": backbone.window,
        }

    def encoder_for(self, texts: Sequence[Fields]) -> SentenceEncoder | None:
        """Return the engine's encoder or else the default one, or None if that cannot read these texts."""
        encoder = self.encoder or self.with_default_encoder.encoder
        return encoder if encoder and encoder.can_read(texts) else None

    def induction_scores(self, seed: int) -> Tensor:
        """Return each attention head's induction score, as a tensor [blocks, heads]."""
        return induction_scores(self.backbone, seed)

    def warn_once(self, message: str, topic: str = "") -> None:
        """Warn, unless this engine or a variant has already warned on the topic, which by default is the message."""
        topic = topic or message
        if topic not in self.warnings_given:
            self.warnings_given.add(topic)
            warnings.warn(message, stacklevel=3)

    @cached_property
    def choice(self) -> tuple[str, str]:
        """The choice is a route's name and the reason for it. It is made on first use, after bad input is refused."""
        trials.check_causal(self.backbone.exact)
        if self._wanted == "auto":
            return self._fastest_route()
        if self._wanted != "plain":
            reason = self._why_not(self._wanted)
            if reason:
                raise ValueError(f"route={self._wanted!r} cannot serve this model: {reason}.")
        return self._wanted, "requested"

    def _fastest_route(self) -> tuple[str, str]:
        """Return the name of the fastest route that can serve the model, and why no faster one can."""
        refusals: list[str] = []
        for name in _RULES:
            reason = self._why_not(name)
            if reason is None:
                return name, "; ".join(refusals) or "the fastest route passed its rules and its trial"
            refusals.append(f"not {name}: {reason}")
        return "plain", "; ".join(refusals)

    @cached_property
    def why_not_parallel(self) -> str | None:
        """This is the reason that the model cannot run the parallel context, or None if it can.

        That context needs what the packed route needs, whichever route runs it.
        """
        if rules.rope_switch(self.backbone.config):
            return "LongRoPE turns positions by the length of the prompt"
        return None if self.choice[0] == "packed" else self._why_not("packed")

    @cached_property
    def segmented(self) -> bool:
        """This is true if the packed route can compute the model's attention in segments."""
        if self.backbone.device.type != "cpu" or self.backbone.config._attn_implementation != "sdpa":
            return False
        exact = self.backbone.exact
        return trials.why_route_fails(exact, PackedRoute(exact, segmented=True)) is None

    def new_route(self) -> Route:
        """Return a route of the chosen kind, with empty caches."""
        name = self.choice[0]
        return PackedRoute(self.backbone, self.segmented) if name == "packed" else _ROUTES[name](self.backbone)

    def locate_post_attention(self) -> None:
        """Find the modules at which `site="post_attention"` is hooked, unless they are known already."""
        if self.backbone.post_attention_modules is None:
            self.backbone.post_attention_modules = trials.find_post_attention(self.backbone)

    def _why_not(self, name: str) -> str | None:
        """Return why the named route cannot serve the model, by its rules or else by a trial, or None if it can."""
        exact = self.backbone.exact  # int8's rounding would hide small faults
        return _RULES[name](exact) or trials.why_route_fails(exact, _ROUTES[name](exact))
