// Turns keys, clicks and the server's replies into actions, one at a time.
import { IMMEDIATE, actions, initial, listed, searched } from "./state.js";
import { $, draw } from "./view.js";

const POLL_MS = 700;
let state = initial;
let latest = 0; // a poll's reply is stale once a later request has gone out
const waiting = [];

function dispatch(name, payload = {}) {
  const given = { at: performance.now(), ...payload };
  if (state.request && !IMMEDIATE.has(name)) return waiting.push([name, given]);
  const before = state;
  state = { ...state, ...actions[name](state, given) };
  draw(state);
  if (state.request && state.request !== before.request) send(state.request);
  while (!state.request && waiting.length) dispatch(...waiting.shift());
  if (state.view !== before.view) poll();
}

async function send({ action, body }) {
  const number = ++latest;
  try {
    const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const response = await fetch(action, body && post);
    const reply = await response.json();
    if (!response.ok) throw new Error(reply.detail);
    if (number === latest) dispatch("receive", { reply });
  } catch (error) {
    const reason = error instanceof TypeError ? "The command has stopped. All earlier answers are saved." : error.message;
    if (body) waiting.length = 0; // they were meant to follow it
    dispatch(body ? "fail" : "disconnect", { reason });
  }
}

const poll = () => state.request || send({ action: `state?review=${state.view === "review"}` });

function keyAction(event) {
  const { key, shiftKey, target } = event;
  const isTyping = state.isSearching && (state.query || state.view === "label");
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    const name = { z: shiftKey ? "redo" : "undo", y: "redo" }[key.toLowerCase()];
    return name && !state.query && [name];
  }
  if (target.matches("button, select") && ["Enter", " ", "ArrowUp", "ArrowDown"].includes(key)) return; // reached by Tab
  if (key === "F2") return ["startRenaming"];
  if (key === "Escape") return isTyping ? ["endSearch"] : ["show", { view: "label" }];
  if (state.view === "review") {
    const answer = listed(state)[state.cursor];
    return { ArrowUp: ["point", { step: -1 }], ArrowDown: ["point", { step: 1 }], Enter: answer && ["open", { key: answer.key }] }[key];
  }
  if (state.view !== "label") return;
  if (isTyping) return key === "Enter" && (state.query.trim() ? ["choose", { name: searched(state, shiftKey) }] : ["endSearch"]);
  if (/^[1-9]$/.test(key)) {
    const found = state.server.classes.find((each) => String(each.key) === key);
    return found ? ["choose", { name: found.name }] : ["complain", { reason: `No class has the key ${key}.` }];
  }
  const forSpans = state.server.kind === "spans" && {
    ArrowLeft: ["move", { step: -1, extend: shiftKey }],
    ArrowRight: ["move", { step: 1, extend: shiftKey }],
    Delete: ["clear"],
    Backspace: ["clear"],
  };
  return {
    0: ["dismiss", { status: "none fits" }],
    "-": ["dismiss", { status: "skipped" }],
    "=": ["show", { view: "review" }],
    "/": ["search"],
    " ": ["takeGuess"],
    Enter: ["accept"],
    ...forSpans,
  }[key];
}

function perform(name, payload) {
  if (name === "choose") dispatch("endSearch");
  dispatch(name, payload);
}

document.addEventListener("keydown", (event) => {
  if (!state.server || event.isComposing || state.renaming !== null || event.target.closest("#topics")) return;
  const action = keyAction(event);
  if (action) {
    event.preventDefault();
    if (!event.repeat || ["move", "point"].includes(action[0])) perform(...action); // a held key would answer texts unseen
  } else if (/^(\S|Dead|Process)$/u.test(event.key) && !event.metaKey && (!event.ctrlKey || event.altKey) && !event.target.matches("select")) {
    $("search").focus(); // so the letter lands there
  }
});

// A clicked button takes no focus, or Enter would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("[data-action]") && event.preventDefault());
document.addEventListener("click", (event) => {
  const { action, payload = "{}" } = event.target.closest("[data-action]")?.dataset ?? {};
  if (action && state.server && (event.detail < 2 || ["undo", "redo"].includes(action))) perform(action, JSON.parse(payload));
});

function offsetOf(node, offset, fallback) {
  const piece = node.parentElement?.closest("[data-start]");
  return piece ? Number(piece.dataset.start) + [...node.data.slice(0, offset)].length : fallback;
}

document.addEventListener("pointerup", (event) => {
  if (state.server?.kind !== "spans" || event.target.closest("button")) return;
  const native = getSelection();
  const piece = event.target.closest("[data-start]");
  const dragged = native.isCollapsed ? [] : [...$("text").querySelectorAll("[data-start]")].filter((each) => native.containsNode(each, true));
  if (dragged.length && !event.shiftKey) {
    const { startContainer, startOffset, endContainer, endOffset } = native.getRangeAt(0);
    const start = offsetOf(startContainer, startOffset, Number(dragged[0].dataset.start));
    dispatch("select", { start, end: offsetOf(endContainer, endOffset, Number(dragged.at(-1).dataset.end)), exact: event.altKey });
  } else if (piece) {
    // A finger has no Shift, so its second tap extends a selection that has no class yet.
    const isOpen = state.selection && !state.marks.some((mark) => mark.start <= state.selection.anchor[0] && state.selection.anchor[0] < mark.end);
    const extend = event.shiftKey || (event.pointerType === "touch" && isOpen);
    dispatch("select", { start: Number(piece.dataset.start), end: Number(piece.dataset.end), isClick: true, extend });
  } else return;
  native.removeAllRanges();
});

$("search").onfocus = () => state.isSearching || dispatch("search");
$("search").oninput = () => dispatch("search", { query: $("search").value });
$("text").onfocus = () => state.isSearching && dispatch("endSearch");
$("filter").onchange = () => dispatch("filter", { filter: $("filter").value });
$("renaming").oncancel = () => dispatch("endRenaming");
$("renaming").onsubmit = (event) => {
  event.preventDefault();
  dispatch("endRenaming", { from: $("from").value, to: $("to").value });
};
$("topics").onsubmit = (event) => {
  event.preventDefault();
  const form = new FormData(event.target);
  dispatch("nameTopic", { keys: form.getAll("keys"), name: form.get("name") });
};
setInterval(poll, POLL_MS);
poll();
