"""The text of prompts, as a document or as a chat."""

import re
from collections.abc import Sequence

from jinja2 import TemplateError

from batchicl.task.template import Fields, Template
from batchicl.wrappers.text.tokenizer import TextTokenizer

SEPARATOR = "\n\n"
Shot = tuple[Fields, str]
"""A shot is an example's text and its answer."""

# This matches a tag such as "<think>" that is left open at the end of a prompt.
_OPEN_THOUGHT = re.compile(r"(?i)[<\[](?!/|\|?end)[\w|:]*think[\w|]*[>\]]\s*$")
# This matches the placeholders around which a chat template is rendered.
_SLOT = re.compile(r"SLOT(\d+)X")


class DocumentLayout:
    """This layout writes a prompt as the instruction, the examples and the cue, with blank lines between them.

    Attributes:
        lead: The text with which every cue starts.
        gap: The text between an example's cue and its answer.
        closing: The text that follows an example's answer.
        after_cue: The text that follows the query's cue, and so ends the prompt.
    """

    def __init__(self, instruction: str, template: Template) -> None:
        self.instruction = instruction
        self.template = template
        self.lead = template.lead
        self.gap = template.gap
        self.closing = template.ending + SEPARATOR + template.lead
        self.after_cue = ""

    def cue(self, text: Fields) -> str:
        """Return the template filled with a text, up to where the answer would start."""
        return self.template.cue(text)

    def spans(self, text: Fields) -> list[tuple[int, int]]:
        """Return where each field is in a prompt's characters, as negative indices from its end."""
        cue = self.template.cue(text)
        end = cue.index(self.cue(text)) + len(self.cue(text)) + len(self.after_cue)
        return [(start - end, stop - end) for start, stop in self.template.spans(text)]

    def opening(self, shots: Sequence[Shot]) -> str:
        """Return the part of a prompt that comes before the query's cue."""
        parts = [self.instruction] if self.instruction else []
        parts += [self.cue(text) + self.gap + answer + self.template.ending for text, answer in shots]
        return "".join(part + SEPARATOR for part in parts)

    def prompt(self, shots: Sequence[Shot], text: Fields) -> str:
        """Return the whole prompt for a query after these examples."""
        return self.opening(shots) + self.cue(text) + self.after_cue


class ChatLayout(DocumentLayout):
    """This layout writes a chat: the instruction is the system turn, and each example a user turn and a reply.

    The chat template is rendered around placeholders, so it never sees, nor reacts to, users' text.
    """

    def __init__(self, instruction: str, template: Template, tokenizer: TextTokenizer) -> None:
        super().__init__(instruction.strip(), template)
        self._tokenizer = tokenizer
        self._skeletons: dict[int, list[str]] = {}
        self._system_role = bool(self.instruction)
        try:
            self._skeleton(1)
        except (TemplateError, ValueError):  # the template refuses the system role, or drops it
            self._system_role = False
        *_, before_reply, _, after_reply, _, self.after_cue = self._skeleton(1)
        # A label cannot stand where a thought or a channel's name is due, but it can where an example's reply does.
        stops_short = before_reply != self.after_cue and before_reply.startswith(self.after_cue)
        self.skips_thinking = stops_short or bool(_OPEN_THOUGHT.search(tokenizer.unmark(self.after_cue)))
        if self.skips_thinking:
            self.after_cue = before_reply
        self.lead = template.lead.lstrip()
        self.gap = ""
        self.closing = template.ending.rstrip() + after_reply

    def cue(self, text: Fields) -> str:
        return self.template.cue(text).strip()  # many chat templates trim their turns

    def opening(self, shots: Sequence[Shot]) -> str:
        contents = [self.instruction]
        for text, answer in shots:
            contents += [self.cue(text), answer + self.template.ending.rstrip()]
        parts = self._skeleton(len(shots))[:-2]
        return "".join(contents[int(part)] if index % 2 else part for index, part in enumerate(parts))

    def _skeleton(self, shots: int) -> list[str]:
        """Return markup alternating with slot numbers. Slot 0 is the instruction, and the last is the query's cue."""
        if shots not in self._skeletons:
            slots = range(1, 2 * shots + 2)
            turns = [("user" if slot % 2 else "assistant", f"SLOT{slot}X") for slot in slots]
            if self._system_role:
                turns.insert(0, ("system", "SLOT0X"))
            elif self.instruction:
                turns[0] = ("user", f"SLOT0X{SEPARATOR}SLOT1X")
            parts = _SLOT.split(self._tokenizer.render_chat(turns))
            found = [int(slot) for slot in parts[1::2]]
            expected = [0, *slots] if self.instruction else list(slots)
            if sorted(found) != expected or found[-1] != slots[-1]:
                raise ValueError("The tokenizer's chat template drops or repeats turns. Pass chat=False.")
            self._skeletons[shots] = parts
        return self._skeletons[shots]
