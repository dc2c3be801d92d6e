// The page's state is one value. Each action takes it, and gives the keys that change. `request` asks the server.
// Offsets count code points, as Python does.

// Nobody reads a text in less, so a quicker answer is a doubled click or key.
const READING_MS = 250;

export const initial = {
  server: null, // its last reply
  request: null, // {action, body}, while that is on its way
  shownAt: 0,
  marks: [], // the user's own choice so far: {label}, and for spans {start, end, label}
  selection: null, // {anchor, focus}, each a [start, end]
  view: "label", // or "review", "topics", or "classes" on a narrow screen
  isSearching: false,
  query: "",
  answers: [],
  filter: "all",
  cursor: 0, // among the answers that are listed
  renaming: null,
  message: "",
  isRefusal: false,
  offline: "",
};

export const range = ({ anchor, focus }) => ({ start: Math.min(anchor[0], focus[0]), end: Math.max(anchor[1], focus[1]) });
export const overlap = (a, b) => a.start < b.end && b.start < a.end;
const folded = (text) => text.trim().replace(/\s+/g, " ").toLowerCase();
const refuse = (message) => ({ message, isRefusal: true });
const say = (message) => ({ message, isRefusal: false });
const ask = (action, body = {}) => ({ request: { action, body } });
const SEARCH_ENDED = { isSearching: false, query: "" };

// The classes that fit the search, the best first. Without one they keep the order of their keys.
export function matches({ server, query }) {
  const rank = ({ name }) => (folded(name) === folded(query) ? 0 : folded(name).startsWith(folded(query)) ? 1 : 2);
  return server.classes.filter(({ name }) => folded(name).includes(folded(query))).sort((a, b) => rank(a) - rank(b));
}

// What Enter in the search box gives. With Shift, it is the name just as it was typed.
export function searched(state, asTyped) {
  const [best] = matches(state);
  return best && (!asTyped || folded(best.name) === folded(state.query)) ? best.name : state.query.trim();
}

export function listed({ server, answers, filter, query }) {
  const fits = (answer) =>
    filter.startsWith("class:") ? answer.names.includes(filter.slice("class:".length))
    : filter === "contradicted" ? Object.hasOwn(server.doubts, answer.key)
    : filter === "all" || answer.status === filter;
  return answers.filter((answer) => fits(answer) && folded(`${answer.place} ${answer.text} ${answer.answer}`).includes(folded(query)));
}

function answer(state, at, body) {
  if (!state.server.item) return {};
  if (at < state.shownAt + READING_MS) return refuse("Not answered: this text had only just appeared.");
  return ask("answer", { key: state.server.item.key, ...body });
}

function withSpan(marks, span) {
  return [...marks.filter((mark) => !overlap(mark, span)), span].sort((a, b) => a.start - b.start);
}

function renamed(marks, [from, to]) {
  const all = marks.map((mark) => (mark.label === from ? { ...mark, label: to } : mark));
  return all.filter((mark, at) => all.findIndex((other) => other.label === mark.label && other.start === mark.start) === at);
}

export const actions = {
  receive(state, { reply, at }) {
    const { server: before } = state;
    const changes = { server: reply, offline: "", answers: reply.answers ?? state.answers };
    if (reply.message) Object.assign(changes, say(reply.message), { request: null });
    else if (reply.notice && reply.version !== before?.version) Object.assign(changes, say(reply.notice));
    if (reply.turn !== before?.turn) return { ...changes, shownAt: at, marks: reply.item?.marks ?? [], selection: null };
    return reply.renamed[0] === before.renamed[0] ? changes : { ...changes, marks: renamed(state.marks, reply.renamed[1]), filter: "all" };
  },
  fail: (state, { reason }) => ({ request: null, ...refuse(`Not saved: ${reason}`) }),
  disconnect: (state, { reason }) => ({ offline: reason }),
  complain: (state, { reason }) => refuse(reason),

  choose(state, { name, at }) {
    const { kind, item, classes } = state.server;
    if (kind === "classification" || !item) return answer(state, at, { label: name });
    const added = classes.some((known) => known.name === name) ? {} : ask("add", { name });
    if (kind === "multi_label") {
      const others = state.marks.filter((mark) => mark.label !== name);
      return { ...added, marks: others.length < state.marks.length ? others : [...others, { label: name }] };
    }
    if (!state.selection) return { ...added, ...refuse("Select some words first, and then their class.") };
    return { ...added, marks: withSpan(state.marks, { ...range(state.selection), label: name }) };
  },
  takeGuess(state, { at }) {
    const { kind, item } = state.server;
    if (!item?.guess.length) return refuse("The model has no guess for this text.");
    if (kind === "classification") return answer(state, at, { label: item.guess[0].label });
    const isTaken = (guess) => state.marks.some((mark) => (kind === "spans" ? overlap(mark, guess) : mark.label === guess.label));
    const taken = item.guess.filter((guess) => !isTaken(guess)).map(({ start, end, label }) => ({ start, end, label }));
    return { marks: [...state.marks, ...taken].sort((a, b) => a.start - b.start) };
  },
  accept(state, { at }) {
    const { kind, item } = state.server;
    if (!item) return {};
    if (!state.marks.length) return refuse("Nothing is chosen yet. If nothing applies, press 0.");
    const letters = [...item.fields[0][1]];
    const spans = state.marks.map((mark) => ({ ...mark, text: letters.slice(mark.start, mark.end).join("") }));
    const names = state.marks.map((mark) => mark.label);
    return answer(state, at, { label: { classification: names[0], multi_label: names, spans }[kind] });
  },
  dismiss(state, { status, at }) {
    if (state.marks.length && state.server.kind !== "classification") return refuse("That would lose your marks. Remove them first, or press Enter.");
    return answer(state, at, { status });
  },
  remove: (state, { index }) => ({ marks: state.marks.toSpliced(index, 1) }),
  undo: () => ({ ...ask("undo"), view: "label" }),
  redo: () => ({ ...ask("redo"), view: "label" }),

  // From the mouse. A click on a span selects all of it, and a drag grows to whole words unless it is `exact`.
  select(state, { start, end, isClick, exact, extend }) {
    const words = (state.server.item?.words ?? []).filter(([first, last]) => overlap({ start: first, end: last }, { start, end }));
    const mark = isClick && state.marks.find((each) => overlap(each, { start, end }));
    if (!mark && !words.length) return { selection: null };
    const [first, last] = [words[0]?.[0], words.at(-1)?.[1]];
    const focus = mark ? [mark.start, mark.end] : exact ? [Math.max(start, first), Math.min(end, last)] : [first, last];
    return { selection: { anchor: extend && state.selection ? state.selection.anchor : focus, focus } };
  },
  move({ server, selection }, { step, extend }) {
    const words = server.item?.words ?? [];
    if (!words.length) return {};
    if (!selection) return { selection: { anchor: words[0], focus: words[0] } };
    const { start, end } = extend ? { start: selection.focus[0], end: selection.focus[1] } : range(selection);
    const focus = (step > 0 ? words.find((word) => word[0] >= end) : words.findLast((word) => word[1] <= start)) ?? selection.focus;
    return { selection: { anchor: extend ? selection.anchor : focus, focus } };
  },
  clear({ marks, selection }) {
    const kept = marks.filter((mark) => !selection || !overlap(mark, range(selection)));
    return kept.length < marks.length ? { marks: kept } : refuse("Select a span first, to remove it.");
  },

  search: (state, { query = state.query }) => ({ isSearching: true, query, cursor: 0 }),
  endSearch: () => SEARCH_ENDED,
  show: (state, { view }) => ({ ...SEARCH_ENDED, view, isSearching: view === "review", cursor: 0 }),
  filter: (state, { filter }) => ({ filter, cursor: 0 }),
  point: (state, { step }) => ({ cursor: Math.max(0, Math.min(listed(state).length - 1, state.cursor + step)) }),
  open: (state, { key }) => ({ ...SEARCH_ENDED, ...ask("open", { key }), view: "label" }),
  nameTopic: (state, { keys, name }) => ask("name_topic", { keys, name }),
  startRenaming: ({ server }, { name = server.classes[0]?.name ?? null }) => ({ renaming: name }),
  endRenaming: (state, { from, to }) => ({ renaming: null, ...(to ? ask("rename", { old: from, new: to }) : {}) }),
};

// These do not depend on the reply to a save, so they need not wait for one.
export const IMMEDIATE = new Set(["receive", "fail", "disconnect", "search", "endSearch"]);
