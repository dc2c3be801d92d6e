// Turns keys, clicks and the server's replies into actions, one at a time.
import { historyAction, isComposing, keyAction, searchedAction, shortcutOf } from "./keys.js";
import { IMMEDIATE, actions, initial } from "./state.js";
import { pointerAction } from "./text.js";
import { $, draw, drawOverflow } from "./view.js";

const POLL_MS = 700;
// A key that follows a digit within this time goes on with a name, such as "2fa". Nobody reads the next text so soon.
const TYPING_MS = 700;
// A name that is being typed is put aside by these, which may show something else, and is given up by those.
const LEAVING = new Set(["undo", "redo", "show", "listDisagreements"]);
const DECIDING = new Set(["choose", "dismiss", "keep", "takeGuess", "takeOpinion"]);
const STORE = `typed in ${location.pathname}`;

let state = { ...initial, typed: JSON.parse(sessionStorage.getItem(STORE) ?? "{}") };
let latest = 0; // a poll's reply is stale once a later request has gone out
let digits = null; // {text, at}: the last keys, if they began with a digit and may yet be a name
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

const poll = () => state.request || send({ action: state.view === "review" ? `state?answers_since=${state.answersVersion}` : "state" });

function perform(name, payload) {
  if (name === "accept" && state.query.trim()) return perform(...searchedAction(state, false)); // the button is Enter
  if (DECIDING.has(name)) dispatch("endSearch");
  if (LEAVING.has(name)) dispatch("putNameAside");
  dispatch(name, payload);
}

// Tells whether a key shows that the digits before it were the start of a name, and if so, moves them to the search.
function continuesName(event) {
  const at = performance.now();
  const earlier = digits && at < digits.at + TYPING_MS ? digits.text : "";
  digits = null;
  if (state.view !== "label" || state.isSearching || event.repeat || [...event.key].length > 1) return false;
  const isDigit = /^\d$/.test(shortcutOf(event));
  // With several labels or spans, digits and a space are shortcuts that may well come in a row.
  const isShortcut = state.server.kind !== "classification" && (isDigit || event.key === " ");
  if (earlier && !isShortcut && shortcutOf(event) !== "=") {
    dispatch("search", { query: earlier });
    dispatch("takeBackDigit");
    return true;
  }
  if (isDigit && !earlier) dispatch("beginDigit");
  if (isDigit || (earlier && isShortcut)) digits = { text: earlier + event.key, at };
  return false;
}

document.addEventListener("keydown", (event) => {
  if (!state.server || state.renaming !== null || event.key === "Shift") return;
  const isInTopics = event.target.closest("#topics");
  if (isComposing(event)) return isInTopics || $("search").focus();
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    const name = historyAction(event);
    digits = null;
    if (name) event.preventDefault();
    return name && perform(name);
  }
  if (isInTopics) return;
  const action = !continuesName(event) && keyAction(event, state);
  if (action) {
    event.preventDefault();
    if (!event.repeat || ["move", "select", "point", "pointAtOption"].includes(action[0])) perform(...action); // a held key would answer texts unseen
  } else if (/^(\S|Dead)$/u.test(event.key) && !event.target.matches("select")) {
    $("search").focus(); // so the letter lands there
  }
});

// A clicked button takes no focus, or Enter would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("[data-action]") && event.preventDefault());
document.addEventListener("click", (event) => {
  const { action, payload = "{}" } = event.target.closest("[data-action]")?.dataset ?? {};
  digits = null;
  if (action && state.server && (event.detail < 2 || ["undo", "redo"].includes(action))) perform(action, JSON.parse(payload));
});

document.addEventListener("pointerup", (event) => {
  const action = state.server?.kind === "spans" && pointerAction(event, state);
  if (!action) return;
  dispatch(...action);
  getSelection().removeAllRanges();
});

$("search").onfocus = () => state.isSearching || dispatch("search");
$("search").oninput = () => dispatch("search", { query: $("search").value });
$("text").onfocus = () => state.isSearching && dispatch("endSearch");
$("text").onscroll = onresize = drawOverflow;
$("filter").onchange = () => dispatch("filter", { filter: $("filter").value });
$("renaming").oncancel = () => dispatch("endRenaming");
$("from").onchange = () => dispatch("startRenaming", { name: $("from").value });
$("delete").onclick = () => dispatch("deleteClass", { name: $("from").value });
$("renaming").onsubmit = (event) => {
  event.preventDefault();
  dispatch("endRenaming", { from: $("from").value, to: $("to").value });
};
$("topics").oninput = ({ target }) => {
  if (target.type === "checkbox") dispatch("tick", { key: target.value, isTicked: target.checked });
  else dispatch("typeTopicName", { key: target.dataset.key, name: target.value });
};
$("topics").onsubmit = (event) => {
  event.preventDefault();
  const form = new FormData(event.target);
  dispatch("nameTopic", { number: Number(event.target.dataset.number), keys: form.getAll("keys"), name: form.get("name") });
};
addEventListener("pagehide", () => {
  if (state.server) sessionStorage.setItem(STORE, JSON.stringify(actions.putNameAside(state).typed ?? state.typed));
});
setInterval(poll, POLL_MS);
poll();
