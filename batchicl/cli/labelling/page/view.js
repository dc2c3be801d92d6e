// Draws the state. Users' text reaches the page only as text nodes and attributes, never as markup.
import { listed, matches, overlap, range, searched } from "./state.js";

export const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const KEYS = 9;
const LISTED = 300;
const HINTS = {
  classification: "Press a class's key, or type its name.",
  multi_label: "Choose every label that applies, and press Enter.",
  spans: "Select words with the mouse (Alt for part of a word), or with ← → and Shift. Then choose their class.",
};

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value !== false) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== false));
  return node;
}

const button = (action, payload, attributes, ...children) =>
  element("button", { "data-action": action, "data-payload": JSON.stringify(payload), ...attributes }, ...children);

// A part is touched only when what it shows has changed, so that a poll disturbs no drag, scroll or focus.
const drawn = new Map();
function whenChanged(name, inputs, update) {
  const key = JSON.stringify(inputs);
  if (drawn.get(name) !== key) update();
  drawn.set(name, key);
}
const fill = (id, inputs, build) => whenChanged(id, inputs, () => $(id).replaceChildren(...build()));

export function draw(state) {
  const { server } = state;
  const problem = state.offline || server?.problem;
  $("message").textContent = problem || state.message;
  $("message").classList.toggle("refusal", Boolean(problem) || state.isRefusal);
  if (!server) return;
  document.body.dataset.view = state.view;
  document.body.ariaBusy = Boolean(state.request);
  for (const tab of $("tabs").children) tab.ariaCurrent = JSON.parse(tab.dataset.payload).view === state.view;
  drawText(state);
  drawChoices(state);
  drawReview(state);
  drawTopics(state);
  drawProgress(server);
  if (server.shares) drawShares(server);
  drawFocus(state);
}

function drawText({ server, marks, selection }) {
  const { item, kind, counts, doubts } = server;
  const notes = [item?.place, item?.saved && `saved as ${item.saved}`, item?.is_older && "a class was added since, so answer again, or skip to keep that", item && doubts[item.key]];
  $("place").textContent = notes.filter(Boolean).join(" · ");
  fill("text", [item?.fields, item ? kind === "spans" && [marks, selection, item.guess] : counts], () => {
    if (!item) return [element("p", {}, counts.skipped ? `No new text is left. Review has the ${counts.skipped} that you skipped.` : "Every text has an answer.")];
    if (kind === "spans") return [element("p", {}, ...words(item, marks, selection))];
    return item.fields.flatMap(([name, text]) => [item.fields.length > 1 ? element("small", {}, name) : "", element("p", {}, text.trim())]);
  });
  whenChanged("turn", server.turn, () => $("text").scrollTo(0, 0));
  whenChanged("selection", selection, () => $("text").querySelector(`[data-start="${selection?.focus[0]}"]`)?.scrollIntoView({ block: "nearest" }));
}

// Each word and gap is a node that knows its offsets.
function words(item, marks, selection) {
  const letters = [...item.fields[0][1]];
  const selected = selection ? [range(selection)] : [];
  const edges = [...item.words.flat(), ...[...marks, ...selected].flatMap(({ start, end }) => [start, end])];
  const cuts = [...new Set(edges)].sort((a, b) => a - b);
  const nodes = [];
  for (const [at, end] of cuts.slice(1).entries()) {
    const start = cuts[at];
    const covers = (span) => overlap(span, { start, end });
    const index = marks.findIndex(covers);
    const style = selected.some(covers) ? "selected" : index < 0 && item.guess.some(covers) && "guessed";
    const piece = element("span", { "data-start": start, "data-end": end, class: style }, letters.slice(start, end).join(""));
    if (index < 0) nodes.push(piece);
    else if (marks[index].start === start) nodes.push(element("mark", {}, piece));
    else nodes.at(-1).append(piece);
    if (marks[index]?.end === end) nodes.at(-1).append(button("remove", { index }, { "data-label": marks[index].label, "aria-label": "Remove" }));
  }
  return nodes;
}

function drawChoices(state) {
  const { server, marks, query } = state;
  const { kind, item } = server;
  const guesses = item?.guess ?? [];
  const name = ({ start, end, label }) => (kind === "spans" ? `${[...item.fields[0][1]].slice(start, end).join("")}: ${label}` : label);
  fill("chosen", [marks, guesses, item?.key], () => [
    ...marks.map((mark, index) => button("remove", { index }, { class: "own", title: "Remove" }, `${name(mark)} ×`)),
    ...(guesses.length ? [button("takeGuess", {}, { class: "guessed" }, element("kbd", {}, "Space"), ` Guess: ${guesses.map(name).join(", ")}`)] : []),
    ...(marks.length || guesses.length ? [] : [element("small", {}, HINTS[kind])]),
  ]);
  fill("choices", [server.classes, marks, guesses, query], () => {
    const typed = query.trim();
    const buttons = matches(state).map(({ name, key }, at) => {
      const guess = kind !== "spans" && guesses.find(({ label }) => label === name);
      const shown = typed ? !at && "Enter" : key <= KEYS && String(key);
      const attributes = { class: Boolean(guess) && "guessed", "aria-pressed": String(kind !== "spans" && marks.some(({ label }) => label === name)) };
      return button("choose", { name }, attributes, shown && element("kbd", {}, shown), element("span", {}, name), Boolean(guess) && element("small", {}, percent(guess.score)));
    });
    const isNew = typed && !server.classes.some(({ name }) => name === searched(state, true));
    const key = element("kbd", {}, buttons.length ? "Shift+Enter" : "Enter");
    return isNew ? [...buttons, button("choose", { name: typed }, {}, key, element("span", {}, `New class: ${typed}`))] : buttons;
  });
  $("search").placeholder = state.view === "review" ? "Search the answers" : `Type to find or add a class (${server.classes.length} so far)`;
  $("accept").hidden = kind === "classification";
  $("undo").disabled = !server.can_undo;
  $("redo").disabled = !server.can_redo;
}

function drawReview(state) {
  const { server, filter, cursor } = state;
  const filters = [
    ["all", "All answers"],
    ["skipped", "Skipped"],
    ["none fits", "None"],
    ["contradicted", "The other labels contradict this one"],
    ...server.classes.map(({ name }) => [`class:${name}`, name]),
  ];
  fill("filter", filters, () => filters.map(([value, title]) => element("option", { value }, title)));
  $("filter").value = filter;
  const answers = state.view === "review" ? listed(state) : [];
  fill("answers", [answers.slice(0, LISTED), answers.length, cursor, server.doubts], () => [
    ...answers.slice(0, LISTED).map(({ key, place, text, answer }, at) =>
      button("open", { key }, { "aria-current": String(at === cursor) }, element("b", {}, answer), element("small", {}, [place, server.doubts[key]].filter(Boolean).join(" · ")), element("span", {}, text)),
    ),
    element("small", {}, answers.length > LISTED ? `These are the latest ${LISTED} of ${answers.length}. Search for the others.` : `${answers.length} found`),
  ]);
  whenChanged("cursor", cursor, () => $("answers").children[cursor]?.scrollIntoView({ block: "nearest" }));
}

function drawProgress({ classes, counts, file, quality, status }) {
  const { measure, accuracy, interval = [0, 0], rows, advice } = quality;
  $("status").textContent = status;
  $("total").textContent = `${counts.labelled ?? 0} labelled, ${counts["none fits"] ?? 0} none, ${counts.skipped ?? 0} skipped, in ${file}`;
  $("measure").textContent = measure ? `Estimated ${measure}` : "Quality";
  $("estimate").textContent = !measure ? "–" : quality.is_too_early ? "Too early to tell" : percent(accuracy);
  $("gauge").hidden = !measure;
  Object.assign($("interval").style, { left: percent(interval[0]), width: percent(interval[1] - interval[0]) });
  $("advice").textContent = measure
    ? `${interval.map(percent).join(" to ")} (90% interval), from the ${rows} rows that were drawn at random. ${advice}`
    : "It appears after a few labels.";
  fill("classes", classes, () => classes.map(({ name, count }) => button("startRenaming", { name }, { title: "Rename or merge" }, element("span", {}, name), element("small", {}, String(count)))));
}

function drawShares({ shares, share_of_none, warning }) {
  const lines = [...Object.entries(shares), ...(share_of_none ? [["(none)", share_of_none]] : [])];
  $("warning").textContent = warning;
  $("warning").hidden = !warning;
  $("measure").textContent = "Shares, with 90% intervals";
  $("estimate").hidden = true;
  $("advice").textContent = "These come from your checks alone. batchicl summarise narrows them with the model's answers.";
  fill("shares", lines, () =>
    lines.flatMap(([name, [, low, high]]) => {
      const interval = element("div", {});
      Object.assign(interval.style, { left: percent(low), width: percent(high - low) });
      return [element("span", {}, `${name} `), element("small", {}, `${percent(low)} to ${percent(high)}`), element("div", { class: "gauge" }, interval)];
    }),
  );
}

function drawTopics({ server: { topics }, view }) {
  $("topics-tab").hidden = !topics.length && view !== "topics";
  const card = ({ words, share, texts }) =>
    element("form", {}, element("b", {}, words.join(", ")), element("small", {}, ` about ${percent(share)} of the file`),
      ...Object.entries(texts).map(([key, text]) => element("label", {}, element("input", { type: "checkbox", name: "keys", value: key, checked: "" }), element("span", {}, text))),
      element("input", { name: "name", required: "", autocomplete: "off", placeholder: "Name of the class", "aria-label": "Name of the class" }),
      element("button", {}, "Label the ticked texts"),
    );
  fill("topics", topics, () => (topics.length ? topics.map(card) : [element("p", {}, "Every topic has a class. Go on under Label.")]));
}

function drawFocus({ server, view, isSearching, query, renaming }) {
  if ($("search").value !== query) $("search").value = query;
  whenChanged("renaming", renaming, () => {
    if (renaming === null) return $("renaming").close();
    $("from").replaceChildren(...server.classes.map(({ name }) => element("option", { value: name, selected: name === renaming }, name)));
    $("to").value = "";
    $("renaming").showModal();
  });
  whenChanged("focus", [server.turn, view, isSearching, renaming], () => renaming === null && $(isSearching ? "search" : "text").focus({ preventScroll: true }));
}
