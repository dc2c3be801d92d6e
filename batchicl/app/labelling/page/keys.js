// What each key means. A key has one meaning in each view, and keeps it on any keyboard layout.
import { listed, options, pointed } from "./state.js";
import { isRightToLeft, wordNear } from "./text.js";

const SIGNS = { Minus: "-", Equal: "=", Slash: "/" };

// While an input method composes a character, its keys are its own. Safari sends the last one after the composition.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

// The shortcut that a key stands for. French keyboards need Shift for digits, so those go by their place.
export function shortcutOf({ key, code, shiftKey }) {
  if (!shiftKey && /^Digit\d$/.test(code)) return code.at(-1);
  const isOtherSign = !shiftKey && /^[^\p{L}\d=/-]$/u.test(key);
  return (isOtherSign && SIGNS[code]) || key;
}

// Z and Y go by what is printed on the key, or on a keyboard with no Latin letters, by their place.
export function historyAction({ key, code, shiftKey }) {
  const letter = /^[a-z]$/i.test(key) ? key.toLowerCase() : code.replace("Key", "").toLowerCase();
  return { z: shiftKey ? "redo" : "undo", y: "redo" }[letter];
}

// Gives [name, payload], or nothing for a key that is typed as text.
export function keyAction(event, state) {
  const { key, target } = event;
  if (target.matches("button, select") && ["Enter", " ", "ArrowUp", "ArrowDown"].includes(key)) return; // reached by Tab
  if (key === "F2") return ["startRenaming"];
  if (state.view === "review") return inReview(key, state);
  if (state.view !== "label") return key === "Escape" && ["show", { view: "label" }];
  return state.isSearching ? inSearch(event, state) : onText(event, state);
}

function inReview(key, state) {
  const answer = listed(state)[state.cursor];
  return {
    ArrowUp: ["point", { step: -1 }],
    ArrowDown: ["point", { step: 1 }],
    Enter: answer && ["open", { key: answer.key }],
    Escape: state.reviewQuery ? ["endSearch"] : ["show", { view: "label" }],
  }[key];
}

function inSearch({ key, shiftKey }, state) {
  if (key === "Escape") return ["endSearch"];
  if (key === "ArrowUp" || key === "ArrowDown") return ["pointAtOption", { step: key === "ArrowUp" ? -1 : 1 }];
  if (key !== "Enter") return;
  return state.query.trim() || state.option !== null ? searchedAction(state, shiftKey) : ["endSearch"];
}

// What Enter does with a typed name.
export function searchedAction(state, asTyped) {
  const all = options(state);
  const option = asTyped ? (all.find(({ isNew }) => isNew) ?? all[0]) : pointed(state);
  return option ? ["choose", { name: option.name }] : ["complain", { reason: "No class starts with that. Choose one with ↓, or add it with Shift+Enter." }];
}

function onText(event, state) {
  const shortcut = shortcutOf(event);
  if (/^[1-9]$/.test(shortcut)) return ["chooseKey", { key: Number(shortcut) }];
  const common = {
    0: ["dismiss", { status: "none fits" }],
    "-": ["dismiss", { status: "skipped" }],
    "=": ["show", { view: "review" }],
    "/": ["search"],
    " ": ["takeGuess"],
    Enter: ["accept"],
    Escape: ["keep"],
  };
  return common[shortcut] ?? (state.server.kind === "spans" && state.server.item && onSpans(event, state));
}

function onSpans({ key, shiftKey: extend }, state) {
  if (key === "Delete" || key === "Backspace") return ["clear"];
  if (key === "ArrowLeft" || key === "ArrowRight") {
    const isForward = (key === "ArrowRight") !== isRightToLeft(state);
    return ["move", { step: isForward ? 1 : -1, extend }];
  }
  const word = wordNear(key, state);
  return word && ["select", { start: word[0], end: word[1], extend }];
}
