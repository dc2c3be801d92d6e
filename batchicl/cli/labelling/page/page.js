// Users' text reaches the page only through textContent and attributes, never as markup.
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const KEYS = 9;

let state = null;
let guess = null; // fixed while a text is shown, so that no key changes under the hand
let picked = new Set(); // the labels of a multi-label answer
let spans = []; // in UTF-16 units, as the browser counts
let marked = null; // the selection that the next class is for
let shown = [];
let busy = false;
let requests = 0;

function element(tag, text, ...children) {
  const node = document.createElement(tag);
  node.append(text ?? "", ...children);
  return node;
}

async function ask(path, body) {
  if (busy) return;
  const number = ++requests;
  busy = body !== undefined;
  try {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const response = await fetch(path, busy ? options : {});
    const reply = await response.json();
    if (number !== requests) return;
    if (!response.ok) throw new Error(reply.detail);
    if (body || $("error").dataset.offline) $("error").textContent = $("error").dataset.offline = "";
    update(reply);
  } catch (error) {
    const offline = error instanceof TypeError;
    $("error").dataset.offline = offline ? "yes" : "";
    $("error").textContent = offline ? "The command has stopped. All earlier answers are saved." : `Not saved: ${error.message}`;
  } finally {
    if (number === requests) busy = false;
  }
}

function update(next) {
  const moved = next.row !== state?.row;
  const relabelled = next.version !== state?.version;
  state = next;
  if (moved) {
    guess = state.guess;
    picked = new Set(state.kind === "multi_label" ? Object.keys(guess ?? {}).filter((name) => guess[name] >= 0.5) : []);
    const units = (points) => [...state.fields[0][1]].slice(0, points).join("").length;
    spans = state.kind === "spans" ? (guess ?? []).map((s) => ({ start: units(s.start), end: units(s.end), label: s.label })) : [];
    marked = null;
    $("search").value = "";
    showText();
  }
  if (moved || relabelled) {
    showChoices();
    showClasses();
  }
  showProgress();
}

function showText() {
  $("place").textContent = state.row === null ? "" : `Row ${state.row}`;
  const parts = state.fields.flatMap(([name, text]) => {
    const paragraph = element("p");
    let end = 0;
    for (const span of spans.sort((a, b) => a.start - b.start)) {
      const mark = element("mark", text.slice(span.start, span.end));
      mark.dataset.label = span.label;
      paragraph.append(text.slice(end, span.start), mark);
      end = span.end;
    }
    paragraph.append(text.slice(end));
    paragraph.dir = "auto";
    return state.fields.length > 1 ? [element("small", name), paragraph] : [paragraph];
  });
  $("text").replaceChildren(...(parts.length ? parts : [element("p", "Every text has been labelled.")]));
}

function showChoices() {
  const typed = $("search").value.trim();
  const odds = (name) => (state.kind !== "spans" && guess && Object.hasOwn(guess, name) ? guess[name] : 0);
  const all = [...new Set([...state.classes.map(([name]) => name), ...picked, ...spans.map((span) => span.label)])];
  const isTyped = (name) => name.toLowerCase() === typed.toLowerCase();
  shown = all.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
  shown.sort((a, b) => isTyped(b) - isTyped(a) || odds(b) - odds(a));
  const isNew = typed && !shown.some(isTyped);
  shown = [...shown.slice(0, 2 * KEYS), ...(isNew ? [typed] : [])];
  const buttons = shown.map((name, at) => {
    const label = element("span", isNew && at === shown.length - 1 ? `New class: ${name}` : name);
    const key = typed ? (at ? (isNew && at === shown.length - 1 ? "Shift+Enter" : "") : "Enter") : at < KEYS ? at + 1 : "";
    const button = element("button", key ? element("kbd", String(key)) : "", label, element("small", odds(name) ? percent(odds(name)) : ""));
    button.style.setProperty("--share", percent(odds(name)));
    if (state.kind === "multi_label") button.setAttribute("aria-pressed", picked.has(name));
    button.onmousedown = (event) => event.preventDefault(); // which would drop the selection
    button.onclick = () => choose(name);
    return button;
  });
  $("choices").replaceChildren(...buttons);
  $("accept").hidden = state.kind === "classification";
  $("undo").disabled = !state.can_undo;
  $("hint").textContent =
    state.kind === "spans" ? "Select words with the mouse, or with ← → and Shift. Then choose their class, or press Delete to clear them." : "";
}

function showClasses() {
  const most = Math.max(1, ...state.classes.map(([, count]) => count));
  const buttons = state.classes.map(([name, count]) => {
    const button = element("button", element("span", name), element("small", String(count)));
    button.style.setProperty("--share", percent(count / most));
    button.title = "Rename or merge";
    button.onclick = () => {
      $("renaming").dataset.old = $("name").value = name;
      $("renaming").returnValue = "";
      $("renaming").showModal();
      $("name").select();
    };
    return button;
  });
  $("total").textContent = `${state.labelled} labelled, in ${state.file}`;
  $("classes").replaceChildren(...buttons);
}

function showProgress() {
  const { measure, accuracy, interval, rows, gain } = state.quality;
  $("status").textContent = state.status;
  $("gauge").hidden = !measure;
  if (!measure) {
    $("estimate").textContent = "–";
    $("advice").textContent = "It appears after a few labels.";
    return;
  }
  $("measure").textContent = `Estimated ${measure}`;
  $("estimate").replaceChildren(percent(accuracy), element("small", interval.map(percent).join(" to ")));
  Object.assign($("interval").style, { left: percent(interval[0]), width: percent(interval[1] - interval[0]) });
  $("point").style.left = percent(accuracy);
  const early = state.quality.is_too_early || state.labelled < 5 * state.classes.length;
  const trend = gain >= 0.01 ? `More labels still help: twice as many would add about ${Math.round(100 * gain)} points.` : early ? "It is too early to tell what more labels would add." : "More labels are adding little.";
  $("advice").textContent = `${trend} The 90% interval rests on the ${rows} rows that were drawn at random.`;
}

function choose(name) {
  if (state.row === null) return;
  $("search").blur();
  if (state.kind === "classification") return answer({ label: name });
  if (state.kind === "multi_label" && !picked.delete(name)) picked.add(name);
  if (state.kind === "spans") mark(name);
  $("search").value = "";
  showChoices();
}

function mark(label) {
  if (!marked) return;
  spans = spans.filter((span) => span.end <= marked.start || marked.end <= span.start);
  if (label) spans.push({ ...marked, label });
  const after = marked;
  showText();
  marked = after;
}

function answer(fields) {
  if (state.row !== null) ask("answer", { row: state.row, ...fields });
}

function accept() {
  const text = state.fields[0]?.[1] ?? "";
  const points = (units) => [...text.slice(0, units)].length;
  const found = spans.map(({ start, end, label }) => ({ start: points(start), end: points(end), label, text: text.slice(start, end) }));
  answer({ label: state.kind === "spans" ? found : [...picked] });
}

function moveSelection(step, extend) {
  const words = [...new Intl.Segmenter(undefined, { granularity: "word" }).segment(state.fields[0][1])].filter((word) => word.segment.trim());
  const last = marked ? words.findLastIndex((word) => word.index < marked.end) : -1;
  const word = words[Math.max(0, Math.min(words.length - 1, last + step))];
  const start = extend && marked ? Math.min(marked.start, word.index) : word.index;
  marked = { start, end: word.index + word.segment.length };
  getSelection().setBaseAndExtent(...pointAt(marked.start), ...pointAt(marked.end));
}

function pointAt(offset) {
  const nodes = document.createTreeWalker($("text"), NodeFilter.SHOW_TEXT);
  while (nodes.nextNode() && offset > nodes.currentNode.length) offset -= nodes.currentNode.length;
  return [nodes.currentNode, offset];
}

function noteSelection() {
  const selection = getSelection();
  if (state?.kind !== "spans" || selection.isCollapsed) return;
  const range = selection.getRangeAt(0);
  if (!range.intersectsNode($("text"))) return;
  const before = (node, offset) => {
    const part = new Range();
    part.selectNodeContents($("text"));
    if (part.comparePoint(node, offset) <= 0) part.setEnd(node, offset);
    return part.toString().length;
  };
  marked = { start: before(range.startContainer, range.startOffset), end: before(range.endContainer, range.endOffset) };
}

function onKey(event) {
  if (!state || event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("renaming").open) return;
  const { key } = event;
  if (event.target === $("search")) {
    if (key === "Enter" && shown.length) choose(shown.at(event.shiftKey ? -1 : 0));
    if (key === "Escape") $("search").blur();
    return;
  }
  noteSelection(); // its own event may come only after this key
  const isSpans = state.kind === "spans" && state.row !== null;
  if (isSpans && key.startsWith("Arrow")) moveSelection(["ArrowLeft", "ArrowUp"].includes(key) ? -1 : 1, event.shiftKey);
  else if (event.repeat) return; // a held key would label texts unseen
  else if (/^[1-9]$/.test(key) && shown[key - 1]) choose(shown[key - 1]);
  else if (key === "/") $("search").focus();
  else if (key === "Enter" && state.kind !== "classification" && event.target.tagName !== "BUTTON") accept();
  else if (isSpans && ["Delete", "Backspace"].includes(key)) mark(null);
  else if (["0", "s", "u"].includes(key.toLowerCase())) $({ 0: "none", s: "skip", u: "undo" }[key.toLowerCase()]).click();
  else return;
  event.preventDefault();
}

$("accept").onclick = accept;
$("none").onclick = () => answer({ status: "none fits" });
$("skip").onclick = () => answer({ status: "skipped" });
$("undo").onclick = () => ask("undo", {});
$("search").oninput = showChoices;
$("renaming").onclose = () => $("renaming").returnValue && ask("rename", { old: $("renaming").dataset.old, new: $("name").value });
document.addEventListener("keydown", onKey);
document.addEventListener("selectionchange", noteSelection);
setInterval(() => ask("state"), 700);
ask("state");
