// Keyboard shortcuts. A letter activates the control with that `aria-keyshortcuts`, unless the user is typing text.

import { getTopDialog } from "./components/dialogs.js";
import { showNotice } from "./components/states.js";
import { h } from "./dom.js";

// After a key that is text, shortcuts are suspended until the keyboard has been idle for this long.
const TYPING_MILLISECONDS = 2000;
// A shortcut that is followed this soon by another letter was the first letter of a word.
const WORD_START_MILLISECONDS = 1000;
const UNDO_KEY = "u";
let lastTextTime = -Infinity;
let lastUndoableTime = -Infinity;

export const createShortcutButton = (key, label, onclick, variant = "plain", attributes = {}) =>
  h(
    `button.${variant}`,
    { type: "button", onclick, "aria-keyshortcuts": key, ...attributes },
    label,
    h("kbd", { "aria-hidden": "true" }, key.toUpperCase()),
  );

export const createUndoButton = (onclick) => createShortcutButton(UNDO_KEY, "Undo", onclick);

const isLetter = (key) => /^[\p{L}\p{M}]{1,2}$/u.test(key) && !/^[A-Za-z]{2}$/.test(key);
const isTextKey = (key) => [...key].length === 1 || isLetter(key) || ["Backspace", "Dead", "Process"].includes(key);

/** Returns the typed Latin letter, or on a non-Latin layout, the letter at the key's QWERTY position. */
function getShortcutLetter({ key, code }) {
  if (/^[a-z]$/i.test(key)) return key.toLowerCase();
  const isNonLatin = key === "Process" || (isLetter(key) && !/\p{Script=Latin}/u.test(key));
  return isNonLatin ? /^Key(.)$/.exec(code)?.[1].toLowerCase() : undefined;
}

const findControl = (letter) =>
  letter && (getTopDialog() ?? document).querySelector(`[aria-keyshortcuts=${letter}]:not([hidden] *)`);

function handleKeyInField(event) {
  const leavesField = ["Enter", "Escape"].includes(event.key) && !event.isComposing;
  if (leavesField && event.target.hasAttribute("aria-keyshortcuts")) {
    event.preventDefault();
    event.target.blur();
    lastTextTime = -Infinity;
  } else if (isTextKey(event.key)) {
    lastTextTime = performance.now();
  }
}

function handleKeyOutsideField(event) {
  const now = performance.now();
  const isTyping = now - lastTextTime < TYPING_MILLISECONDS;
  if (!isTextKey(event.key) || (event.key === " " && !isTyping)) return;
  const control = findControl(getShortcutLetter(event));
  if (control?.matches("input")) {
    event.preventDefault();
    control.focus();
  } else if (control && !isTyping) {
    event.preventDefault();
    if (event.repeat || control.disabled) return;
    if (control.hasAttribute("data-undoable")) lastUndoableTime = now;
    control.click();
  } else {
    lastTextTime = now;
    if (event.key === " ") event.preventDefault(); // It would press the focused button.
    const undoesShortcut = isLetter(event.key) && now - lastUndoableTime < WORD_START_MILLISECONDS;
    lastUndoableTime = -Infinity;
    if (undoesShortcut) findControl(UNDO_KEY)?.click();
    if (control || undoesShortcut) showNotice("Shortcuts are off while you type. Press M to write a note.");
  }
}

export function enableShortcuts() {
  document.addEventListener(
    "keydown",
    (event) => {
      if (!event.key || event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.target.matches("input, select, textarea")) handleKeyInField(event);
      else handleKeyOutsideField(event);
    },
    { capture: true },
  );
}
