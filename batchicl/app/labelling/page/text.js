// Where the words of a text with spans lie on the screen, for the arrows, the mouse and a finger.
import { marksOf, overlap, range } from "./state.js";
import { $ } from "./view.js";

const RIGHT_TO_LEFT = /[\p{Script=Arabic}\p{Script=Hebrew}\p{Script=Syriac}\p{Script=Thaana}\p{Script=Nko}]/u;
const pieceAt = (start) => $("text").querySelector(`[data-start="${start}"]`);

// As a browser lays it out, by the first letter of the paragraph that has the selection.
export function isRightToLeft({ server, selection }) {
  const letters = [...server.item.fields[0][1]];
  const paragraph = selection ? letters.lastIndexOf("\n", selection.focus[0]) + 1 : 0;
  return RIGHT_TO_LEFT.test(letters.slice(paragraph).find((letter) => /\p{L}/u.test(letter)) ?? "");
}

// The word that Home, End, Up or Down leads to, as a [start, end].
export function wordNear(key, { server, selection }) {
  const words = server.item.words;
  if (key === "Home" || key === "End") return words.at(key === "Home" ? 0 : -1);
  if (key !== "ArrowUp" && key !== "ArrowDown") return;
  const from = selection && pieceAt(selection.focus[0])?.getClientRects()[0];
  if (!from) return words[0];
  const direction = key === "ArrowDown" ? 1 : -1;
  const pieces = new Map([...$("text").querySelectorAll("[data-start]")].map((piece) => [Number(piece.dataset.start), piece]));
  let best = { distance: Infinity };
  for (const word of words) {
    const box = pieces.get(word[0])?.getClientRects()[0];
    const lines = box ? Math.round((direction * (box.top - from.top)) / from.height) : 0;
    const distance = lines * innerWidth + Math.abs(box?.left - from.left); // the nearest line comes first
    if (lines > 0 && distance < best.distance) best = { distance, word };
  }
  return best.word ?? selection.focus;
}

function offsetOf(node, offset, fallback) {
  const piece = node.nodeType === Node.TEXT_NODE && node.parentElement.closest("[data-start]");
  return piece ? Number(piece.dataset.start) + [...node.data.slice(0, offset)].length : fallback;
}

// The action for a drag, a click or a tap that has just ended, if it was on the text.
export function pointerAction(event, state) {
  const native = getSelection();
  const dragged = native.isCollapsed ? [] : [...$("text").querySelectorAll("[data-start]")].filter((each) => native.containsNode(each, true));
  if (dragged.length && !event.shiftKey) {
    // It may end anywhere, even on a span's tag.
    const { startContainer, startOffset, endContainer, endOffset } = native.getRangeAt(0);
    const start = offsetOf(startContainer, startOffset, Number(dragged[0].dataset.start));
    return ["select", { start, end: offsetOf(endContainer, endOffset, Number(dragged.at(-1).dataset.end)), exact: event.altKey }];
  }
  const piece = event.target.closest("[data-start]");
  if (!piece) return;
  const place = { start: Number(piece.dataset.start), end: Number(piece.dataset.end) };
  // A finger has no Shift. Its second tap extends a selection that has no class yet, or on that selection, ends it.
  const selected = state.selection && range(state.selection);
  const isOpen = event.pointerType === "touch" && selected && !marksOf(state).some((mark) => overlap(mark, selected));
  if (isOpen && overlap(place, selected)) return ["unselect"];
  return ["select", { ...place, isClick: true, extend: event.shiftKey || isOpen }];
}
