// Modal dialogs. One cannot be closed while its action runs, and asks before it discards a draft.

import { createButton, h } from "../dom.js";

const openDialogs = []; // from bottom to top
let lastDialogId = 0;

export const getTopDialog = () => openDialogs.at(-1)?.element;
const isBusy = (dialog) => dialog.element.querySelector(".lockable").disabled;
const hasDraft = (dialog) => Boolean(dialog.element.querySelector("[data-draft]"));

export const hasBusyDialog = () => openDialogs.some(isBusy);
export const hasUnsavedDialog = () => hasBusyDialog() || openDialogs.some(hasDraft);

export function closeAllDialogs() {
  for (const dialog of openDialogs.toReversed()) dialog.close();
}

/** Runs `action` with all controls of the `.lockable` fieldset around `element` disabled, then restores the focus. */
export async function runLocked(element, action) {
  const [fieldset, focusedElement] = [element.closest(".lockable"), document.activeElement];
  fieldset.disabled = true;
  try {
    return await action();
  } finally {
    fieldset.disabled = false;
    if (document.activeElement === document.body) focusedElement.focus();
  }
}

/** Asks a question whose answer starts no request. Resolves to true if the user chooses `action`. */
export const askQuestion = ({ title, warning, action, cancelLabel = "Cancel" }) =>
  openDialog(title, (dialog) => [
    h("p", null, warning),
    h(
      "div.actions",
      null,
      createButton(cancelLabel, () => dialog.close(), "plain", { autofocus: true }),
      createButton(action, () => dialog.close(true), "danger"),
    ),
  ]);

/**
 * Opens a modal dialog with `buildContent(dialog)`, and resolves to the value that is passed to `dialog.close`.
 * `dialog.requestClose()` closes it on the user's behalf, and `dialog.signal` aborts when it closes. An element with
 * the attribute `data-draft` holds unsaved input; the attribute's value, if any, replaces the warning.
 */
export function openDialog(title, buildContent, size = "small") {
  const { promise, resolve } = Promise.withResolvers();
  const controller = new AbortController();
  const titleElement = h("h2", { id: `dialog-${++lastDialogId}` }, title);
  const element = h(`dialog.${size}`, { "aria-labelledby": titleElement.id, closedby: "none" });

  function close(result) {
    if (controller.signal.aborted) return;
    controller.abort();
    openDialogs.splice(openDialogs.indexOf(dialog), 1);
    element.close();
    element.remove();
    resolve(result);
  }
  async function confirmDiscard() {
    if (!hasDraft(dialog)) return true;
    const warning = element.querySelector("[data-draft]").dataset.draft || "What you entered has not been saved.";
    return askQuestion({ title: "Discard it?", warning, action: "Discard", cancelLabel: "Go back" });
  }
  async function requestClose() {
    if (!isBusy(dialog) && (await confirmDiscard())) close();
  }

  const dialog = { element, signal: controller.signal, close, requestClose, confirmDiscard };
  const header = h("header", null, titleElement, h("span.spinner"), createButton("Close", requestClose, "quiet"));
  element.append(h("fieldset.lockable", null, header, h("div.stack", null, buildContent(dialog))));
  element.addEventListener("close", () => close());
  openDialogs.push(dialog);
  document.getElementById("root").append(element);
  element.showModal();
  element.querySelector("form input:not([type=file]), input[readonly]")?.focus();
  return promise;
}

/** Routes Escape to `requestClose`. The dialog's own cancel event cannot be prevented twice in a row. */
export function enableDialogEscape() {
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.defaultPrevented || event.isComposing || !openDialogs.length) return;
    event.preventDefault();
    openDialogs.at(-1).requestClose();
  });
}
