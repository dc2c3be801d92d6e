// The page's state is one value. Each action takes it, and gives the keys that change. `request` asks the server, which
// holds the marks, the ticks and their history. Offsets count code points, as Python does.

// Nobody reads a text in less, so a quicker answer is a doubled click or key.
const READING_MS = 250;

export const initial = {
  server: null, // its last reply
  request: null, // {action, body}, while that is on its way
  shownAt: 0,
  topicsShownAt: 0,
  selection: null, // {anchor, focus}, each a [start, end]
  view: "label", // or "review", "topics", or "classes" on a narrow screen
  isSearching: false,
  query: "", // the name of a class, as far as it is typed
  option: null, // which of the `options` the arrows have reached
  typed: {}, // the names that were typed for other rows, by their keys, and for topics
  stepsBeforeDigit: 0,
  answers: [],
  answersVersion: -1,
  reviewQuery: "",
  filter: "all",
  cursor: 0, // among the answers that are listed
  renaming: null,
  message: "",
  isRefusal: false,
  offline: "",
};

export const range = ({ anchor, focus }) => ({ start: Math.min(anchor[0], focus[0]), end: Math.max(anchor[1], focus[1]) });
export const overlap = (a, b) => a.start < b.end && b.start < a.end;
export const marksOf = (state) => state.server.item?.marks ?? [];
export const topicKey = ({ words }) => `topic ${words.join(" ")}`;
export const folded = (text) => text.normalize("NFKC").replace(/[\s_]+/g, " ").trim().toLowerCase();
const refuse = (message) => ({ message, isRefusal: true });
const say = (message) => ({ message, isRefusal: false });
const ask = (action, body = {}) => ({ request: { action, body } });
const without = (object, key) => Object.fromEntries(Object.entries(object).filter(([other]) => other !== key));
const SEARCH_ENDED = { isSearching: false, query: "", option: null };
const TOO_SOON = refuse("Not answered: this text had only just appeared.");

// What the search offers: the class of that very name, those that start with it, those that hold it, and a new class.
// Without a search, the classes keep the order of their keys.
export function options({ server, query }) {
  const wanted = folded(query);
  const rank = ({ name }) => (folded(name) === wanted ? 0 : folded(name).startsWith(wanted) ? 1 : 2);
  const found = server.classes.filter(({ name }) => folded(name).includes(wanted)).sort((a, b) => rank(a) - rank(b));
  return !wanted || (found.length && rank(found[0]) === 0) ? found : [...found, { name: query.trim(), isNew: true }];
}

// The option that Enter gives. "spam" may mean "not spam" or a new class, so a match inside a name is never assumed.
export function pointed(state) {
  const all = options(state);
  if (state.option !== null) return all[state.option];
  return folded(state.query) && folded(all[0].name).startsWith(folded(state.query)) ? all[0] : undefined;
}

export function listed({ server, answers, filter, reviewQuery }) {
  const fits = (answer) =>
    filter.startsWith("class:") ? answer.names.includes(filter.slice("class:".length))
    : filter === "contradicted" ? Object.hasOwn(server.doubts, answer.key)
    : filter === "all" ? answer.status !== "disputed"
    : answer.status === filter;
  const wanted = folded(reviewQuery);
  return answers.filter((answer) => fits(answer) && answer.searched.includes(wanted));
}

// Asks for a change to the row that is shown, unless the user cannot have seen that row yet.
function change(state, at, action, body) {
  if (!state.server.item) return {};
  return at < state.shownAt + READING_MS ? TOO_SOON : ask(action, { key: state.server.item.key, ...body });
}

const answer = (state, at, body) => change(state, at, "answer", body);
const mark = (state, at, marks) => change(state, at, "mark", { marks: withTexts(state, marks) });

// A span goes with its text, so that the server need not guess what its offsets count.
function withTexts({ server: { kind, item } }, marks) {
  if (kind !== "spans" || !item) return marks.map(({ label }) => ({ label }));
  const letters = [...item.fields[0][1]];
  return marks.map(({ start, end, label }) => ({ start, end, label, text: letters.slice(start, end).join("") }));
}

// A name that was being typed for a row comes back with that row.
function withTypedName(state) {
  const key = state.server.item?.key;
  if (state.view !== "label" || state.query || state.request || !Object.hasOwn(state.typed, key)) return {};
  return { query: state.typed[key], isSearching: true, typed: without(state.typed, key) };
}

export const actions = {
  receive(state, { reply, at }) {
    const { server: before } = state;
    const changes = { server: reply, offline: "" };
    if (reply.answers) {
      changes.answers = reply.answers.map((each) => ({ ...each, searched: folded(`${each.place} ${each.text} ${each.answer}`) }));
      changes.answersVersion = reply.version;
    }
    if (reply.message !== undefined) Object.assign(changes, say(reply.message), { request: null, view: reply.view ?? state.view });
    else if (reply.notice && reply.version !== before?.version) Object.assign(changes, say(reply.notice));
    if (state.view === "review" && (changes.view ?? "review") !== "review") changes.isSearching = false;
    if (reply.turn !== before?.turn) Object.assign(changes, { shownAt: at, selection: null });
    if (reply.topics?.length !== before?.topics?.length) changes.topicsShownAt = at;
    if (state.filter.startsWith("class:") && !reply.classes.some(({ name }) => `class:${name}` === state.filter)) changes.filter = "all";
    return { ...changes, ...withTypedName({ ...state, ...changes }) };
  },
  fail: (state, { reason }) => ({ request: null, ...refuse(`Not saved: ${reason}`) }),
  disconnect: (state, { reason }) => ({ offline: reason }),
  complain: (state, { reason }) => refuse(reason),

  choose(state, { name, at }) {
    const { kind, item, classes } = state.server;
    if (kind === "classification" || !item) return answer(state, at, { label: name });
    const marks = marksOf(state);
    if (kind === "multi_label") {
      const others = marks.filter(({ label }) => label !== name);
      return mark(state, at, others.length < marks.length ? others : [...others, { label: name }]);
    }
    if (!state.selection) return classes.some((known) => known.name === name) ? refuse("Select some words first, and then their class.") : ask("add", { name });
    const span = { ...range(state.selection), label: name };
    return mark(state, at, [...marks.filter((other) => !overlap(other, span)), span]);
  },
  chooseKey(state, { key, at }) {
    const found = state.server.classes.find((each) => each.key === key);
    return found ? actions.choose(state, { name: found.name, at }) : refuse(`No class has the key ${key}.`);
  },
  takeGuess(state, { at }) {
    const { kind, item } = state.server;
    if (item?.opinions.length) return refuse("Choose the teacher's answer, the model's, or your own.");
    if (!item?.guess.length) return refuse("The model has no guess for this text.");
    if (kind === "classification") return answer(state, at, { label: item.guess[0].label });
    const isTaken = (guess) => item.marks.some((other) => (kind === "spans" ? overlap(other, guess) : other.label === guess.label));
    return mark(state, at, [...item.marks, ...item.guess.filter((guess) => !isTaken(guess))]);
  },
  takeOpinion: (state, { names, at }) => answer(state, at, { label: state.server.kind === "classification" ? names[0] : names }),
  accept(state, { at }) {
    const { kind, item } = state.server;
    if (!item) return {};
    if (item.saved && !item.has_draft) return change(state, at, "keep", { confirm: true });
    if (!item.marks.length && !item.saved) return refuse("Nothing is chosen yet. If nothing applies, press 0.");
    const names = item.marks.map(({ label }) => label);
    return answer(state, at, { label: { classification: names[0], multi_label: names, spans: withTexts(state, item.marks) }[kind] });
  },
  keep: (state, { at }) => (state.server.item?.saved || state.server.item?.opinions.length ? change(state, at, "keep", {}) : {}),
  dismiss(state, { status, at }) {
    const { kind, item } = state.server;
    const wouldLoseMarks = item?.has_draft && item.marks.length && kind !== "classification";
    if (wouldLoseMarks && !(item.saved && status === "skipped")) return refuse("That would lose your marks. Remove them first, or press Enter.");
    return answer(state, at, { status });
  },
  remove: (state, { index, at }) => mark(state, at, marksOf(state).toSpliced(index, 1)),
  undo: () => ask("undo"),
  redo: () => ask("redo"),

  // A digit acts at once. If it turns out to start a name, such as "2fa", what it did is taken back.
  beginDigit: ({ server }) => ({ stepsBeforeDigit: server.steps }),
  takeBackDigit: ({ stepsBeforeDigit }) => ask("undo", { back_to: stepsBeforeDigit }),

  // From the mouse. A click on a span selects all of it, and a drag grows to whole words unless it is `exact`.
  select(state, { start, end, isClick, exact, extend }) {
    const words = (state.server.item?.words ?? []).filter(([first, last]) => overlap({ start: first, end: last }, { start, end }));
    const span = isClick && marksOf(state).find((each) => overlap(each, { start, end }));
    if (!span && !words.length) return { selection: null };
    const [first, last] = [words[0]?.[0], words.at(-1)?.[1]];
    const focus = span ? [span.start, span.end] : exact ? [Math.max(start, first), Math.min(end, last)] : [first, last];
    return { selection: { anchor: extend && state.selection ? state.selection.anchor : focus, focus } };
  },
  unselect: () => ({ selection: null }),
  move({ server, selection }, { step, extend }) {
    const words = server.item?.words ?? [];
    if (!words.length) return {};
    if (!selection) return { selection: { anchor: words[0], focus: words[0] } };
    const { start, end } = extend ? { start: selection.focus[0], end: selection.focus[1] } : range(selection);
    const focus = (step > 0 ? words.find((word) => word[0] >= end) : words.findLast((word) => word[1] <= start)) ?? selection.focus;
    return { selection: { anchor: extend ? selection.anchor : focus, focus } };
  },
  clear(state, { at }) {
    const marks = marksOf(state);
    const kept = marks.filter((each) => !state.selection || !overlap(each, range(state.selection)));
    return kept.length < marks.length ? mark(state, at, kept) : refuse("Select a span first, to remove it.");
  },

  search(state, { query }) {
    if (state.view === "review") return { isSearching: true, ...(query === undefined ? {} : { reviewQuery: query, cursor: 0 }) };
    return { isSearching: true, query: query ?? state.query, option: null };
  },
  endSearch: (state) => (state.view === "review" ? { reviewQuery: "", cursor: 0 } : SEARCH_ENDED),
  putNameAside({ server, query, typed, view }) {
    if (view === "review" || !server.item) return {};
    return { ...SEARCH_ENDED, typed: query ? { ...typed, [server.item.key]: query } : typed };
  },
  pointAtOption(state, { step }) {
    const last = options(state).length - 1;
    const from = state.option ?? (pointed(state) ? 0 : -1);
    return last < 0 ? {} : { option: Math.max(0, Math.min(last, from + step)) };
  },
  show(state, { view }) {
    const changes = { ...SEARCH_ENDED, view, isSearching: view === "review" };
    return { ...changes, ...withTypedName({ ...state, ...changes }) };
  },
  listDisagreements: (state) => ({ ...actions.show(state, { view: "review" }), filter: "disputed", reviewQuery: "", cursor: 0 }),
  filter: (state, { filter }) => ({ filter, cursor: 0 }),
  point: (state, { step }) => ({ cursor: Math.max(0, Math.min(listed(state).length - 1, state.cursor + step)) }),
  open: (state, { key }) => ({ ...SEARCH_ENDED, ...ask("open", { key }), view: "label" }),

  tick: (state, { key, isTicked }) => ask("tick", { key, is_ticked: isTicked }),
  typeTopicName: ({ typed }, { key, name }) => ({ typed: { ...typed, [key]: name } }),
  nameTopic(state, { number, keys, name, at }) {
    const isGone = !state.server.topics?.some((topic) => topic.number === number);
    // The second click of a pair finds its card gone, or another card in its place.
    return isGone || at < state.topicsShownAt + READING_MS ? {} : ask("name_topic", { topic: number, keys, name });
  },
  startRenaming: ({ server }, { name = server.classes[0]?.name ?? null }) => ({ renaming: name }),
  endRenaming: (state, { from, to }) => ({ renaming: null, ...(to ? ask("rename", { old: from, new: to }) : {}) }),
  deleteClass: (state, { name }) => ({ renaming: null, ...ask("delete", { name }) }),
};

// These do not depend on the reply to a save, so they need not wait for one.
export const IMMEDIATE = new Set(["receive", "fail", "disconnect", "search", "endSearch", "putNameAside", "pointAtOption", "typeTopicName"]);
