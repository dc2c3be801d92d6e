// Draws the state. Users' text reaches the page only as text nodes and attributes, never as markup.
import { folded, listed, marksOf, options, overlap, pointed, range, topicKey } from "./state.js";

export const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const KEYS = 9;
const LISTED = 300;
const SAVED_CHARACTERS = 80;
const LISTED_CHARACTERS = 400;
const shorten = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
const HINTS = {
  classification: "Press a class's key, or type its name.",
  multi_label: "Choose every label that applies, and press Enter.",
  spans: "Select words with the mouse (Alt for part of a word), or with ← → and Shift. Then choose their class.",
  touchedSpans: "Tap a span's first word and its last, and then their class. Tap the selection to start again.",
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
  drawOverflow();
}

function drawText(state) {
  const { server, selection } = state;
  const { item, kind, counts, doubts } = server;
  const marks = marksOf(state);
  const notes = [
    item?.place,
    item?.saved && `saved as ${shorten(item.saved, SAVED_CHARACTERS)}`,
    item?.saved && item.has_draft && "your changes are not saved yet",
    item?.is_older && "a class was added since, so answer again, or keep that",
    item && doubts[item.key] && `${doubts[item.key]}; if it is right, press Enter`,
    item?.opinions.length && `the teacher and the model disagree (${server.disagreements} left)`,
    item?.refusal,
  ];
  $("disagreements").hidden = !server.disagreements || Boolean(item?.opinions.length);
  $("disagreements").textContent = `Review ${server.disagreements} ${server.disagreements === 1 ? "row" : "rows"} where teacher and model disagree`;
  $("place").textContent = notes.filter(Boolean).join(" · ");
  fill("text", [item?.fields, item ? kind === "spans" && [marks, selection, item.guess] : [counts, server.disagreements]], () => {
    if (!item && server.disagreements) return [element("p", {}, "No new text is left, apart from the disagreements under Review.")];
    if (!item) return [element("p", {}, counts.skipped ? `No new text is left. Review has the ${counts.skipped} that you skipped.` : "Every text has an answer.")];
    if (kind === "spans") return [element("p", {}, ...words(item, marks, selection))];
    return item.fields.flatMap(([name, text]) => [item.fields.length > 1 ? element("small", {}, name) : "", element("p", {}, text.trim())]);
  });
  whenChanged("turn", server.turn, () => $("text").scrollTo(0, 0));
  whenChanged("selection", selection, () => $("text").querySelector(`[data-start="${selection?.focus[0]}"]`)?.scrollIntoView({ block: "nearest" }));
}

// Scroll bars are often hidden, so a text that goes on below says so.
export function drawOverflow() {
  const { scrollHeight, scrollTop, clientHeight } = $("text");
  $("more").hidden = scrollHeight - scrollTop - clientHeight < 8;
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
  const { server, query, option } = state;
  const { kind, item } = server;
  const marks = marksOf(state);
  const guesses = item?.guess ?? [];
  const opinions = item?.opinions ?? [];
  const name = ({ start, end, label }) => (kind === "spans" ? `${[...item.fields[0][1]].slice(start, end).join("")}: ${label}` : label);
  // A text's one label is replaced by another, and never just removed.
  const chip = (mark, index) =>
    kind === "classification" ? button("accept", {}, { class: "own" }, name(mark)) : button("remove", { index }, { class: "own", title: "Remove" }, `${name(mark)} ×`);
  const hint = HINTS[kind === "spans" && matchMedia("(pointer: coarse)").matches ? "touchedSpans" : kind];
  fill("chosen", [marks, guesses, opinions, item?.key], () => [
    ...opinions.map(({ who, names }) => button("takeOpinion", { names }, { class: "guessed", title: "Save this answer" }, `${who}: `, element("b", {}, names.join(", ") || "none"))),
    ...marks.map(chip),
    ...(guesses.length ? [button("takeGuess", {}, { class: "guessed" }, element("kbd", {}, "Space"), ` Guess: ${guesses.map(name).join(", ")}`)] : []),
    ...(marks.length || guesses.length || opinions.length ? [] : [element("small", {}, hint)]),
  ]);
  fill("choices", [server.classes, marks, guesses, query, option], () => {
    const best = pointed(state)?.name;
    return options(state).map(({ name, key, isNew }) => {
      const guess = kind !== "spans" && guesses.find(({ label }) => label === name);
      const shown = name === best ? "Enter" : isNew ? "Shift+Enter" : !query.trim() && key <= KEYS && String(key);
      const isChosen = kind !== "spans" && marks.some(({ label }) => label === name);
      const attributes = { class: Boolean(guess) && "guessed", "aria-pressed": String(isChosen), "aria-current": String(name === best) };
      const title = element("span", {}, isNew ? `New class: ${name}` : name);
      return button("choose", { name }, attributes, shown && element("kbd", {}, shown), title, Boolean(guess) && element("small", {}, percent(guess.score)));
    });
  });
  whenChanged("option", option, () => $("choices").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" }));
  $("search").placeholder = state.view === "review" ? "Search the answers" : `Type to find or add a class (${server.classes.length} so far)`;
  const isOpened = Boolean(item?.saved);
  $("accept").hidden = kind === "classification" && !marks.length;
  $("keep").hidden = !isOpened && !opinions.length;
  $("keep-title").textContent = isOpened ? "Keep" : "Leave";
  $("skip").hidden = isOpened;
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
    ...(server.disagreements || filter === "disputed" ? [["disputed", "The teacher and the model disagree"]] : []),
    ...server.classes.map(({ name }) => [`class:${name}`, name]),
  ];
  fill("filter", filters, () => filters.map(([value, title]) => element("option", { value }, title)));
  $("filter").value = filter;
  const answers = state.view === "review" ? listed(state) : [];
  fill("answers", [state.answersVersion, state.reviewQuery, filter, answers.length, cursor, server.doubts], () => [
    ...answers.slice(0, LISTED).map(({ key, place, text, answer }, at) =>
      button("open", { key }, { "aria-current": String(at === cursor) }, element("b", {}, answer), element("small", {}, [place, server.doubts[key]].filter(Boolean).join(" · ")), element("span", {}, excerpt(text, state.reviewQuery))),
    ),
    element("small", {}, answers.length > LISTED ? `These are the ${filter === "disputed" ? "strongest" : "latest"} ${LISTED} of ${answers.length}. Search for the others.` : `${answers.length} found`),
  ]);
  whenChanged("cursor", cursor, () => $("answers").children[cursor]?.scrollIntoView({ block: "nearest" }));
}

// A long text is shown from just before the words that were searched for.
function excerpt(text, query) {
  const start = Math.max(text.toLowerCase().indexOf(folded(query)) - 60, 0);
  return `${start ? "…" : ""}${shorten(text.slice(start), LISTED_CHARACTERS)}`;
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
  fill("classes", classes, () => classes.map(({ name, count }) => button("startRenaming", { name }, { title: "Rename, merge or delete" }, element("span", {}, name), element("small", {}, String(count)))));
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

function drawTopics({ server: { topics, has_topics, classes, kind }, view, typed, request }) {
  $("topics-tab").hidden = !has_topics && view !== "topics";
  const card = (topic) =>
    element("form", { "data-number": topic.number }, element("b", {}, topic.words.join(", ")), element("small", {}, ` about ${percent(topic.share)} of the file`),
      ...topic.rows.map(({ key, text }) => element("label", {}, element("input", { type: "checkbox", name: "keys", value: key }), element("span", {}, text))),
      element("input", { name: "name", required: "", list: "names", autocomplete: "off", placeholder: kind === "multi_label" ? "A label, or a;b for two" : "A class, old or new", "aria-label": "Name of the class", "data-key": topicKey(topic) }),
      element("button", {}, "Label the ticked texts"),
    );
  const remark = topics ? "No topic is left to name, or the file has too few texts to find any. Go on under Label." : "Topics appear here once the model has read a sample of the file.";
  // Ticks and names are set apart from the cards, so that a tick keeps the focus where it is.
  fill("topics", topics?.map(({ number, rows }) => [number, rows.map(({ key }) => key)]) ?? null, () => (topics?.length ? topics.map(card) : [element("p", {}, remark)]));
  fill("names", classes, () => classes.map(({ name }) => element("option", { value: name })));
  const ticked = new Set(topics?.flatMap(({ rows }) => rows.filter((row) => row.is_ticked).map(({ key }) => key)));
  for (const input of $("topics").querySelectorAll("input")) {
    if (input.type !== "checkbox") setValue(input, typed[input.dataset.key] ?? "");
    else if (!request) input.checked = ticked.has(input.value);
  }
}

// Setting even the same value would end an input method's composition.
function setValue(input, value) {
  if (input.value !== value) input.value = value;
}

function drawFocus({ server, view, isSearching, query, reviewQuery, renaming }) {
  setValue($("search"), view === "review" ? reviewQuery : query);
  whenChanged("renaming", renaming, () => {
    if (renaming === null) return $("renaming").close();
    $("from").replaceChildren(...server.classes.map(({ name }) => element("option", { value: name, selected: name === renaming }, name)));
    $("delete").hidden = server.classes.some(({ name, count }) => name === renaming && count);
    if ($("renaming").open) return;
    $("to").value = "";
    $("renaming").showModal();
  });
  whenChanged("focus", [server.turn, view, isSearching, renaming], () => renaming === null && $(isSearching ? "search" : "text").focus({ preventScroll: true }));
}
