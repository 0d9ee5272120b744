// Form fields, forms, confirmations and the file drop zone.

import { createWriter } from "../api.js";
import { createButton, h, setChildren } from "../dom.js";
import { formatLocalIsoTime } from "../formatting.js";
import { openDialog, runLocked } from "./dialogs.js";
import { renderError } from "./states.js";

const DEBOUNCE_MILLISECONDS = 300;
const END_OF_DAY = "23:59:59";
let lastElementId = 0;

export function createField(label, control, hint) {
  control.id = `field-${++lastElementId}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div.field",
    null,
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

// Autocomplete and spellcheck are off, so that the browser neither stores names nor sends them to a service.
export const createInput = (attributes) => h("input", { autocomplete: "off", spellcheck: "false", ...attributes });

/** Creates a `<select>` from `options`, which are `[value, label]` pairs. */
export const createSelect = (options, selectedValue) =>
  h(
    "select",
    null,
    options.map(([value, label]) => h("option", { value, selected: value === selectedValue }, label)),
  );

/** Creates a day and an optional time. `getChanges()` returns the request fields, which are empty unless edited. */
export function createExpiryField(expiresAt, hint) {
  const [initialDay, initialTime] = expiresAt ? formatLocalIsoTime(expiresAt).split("T") : [];
  const dayInput = createInput({ type: "date", max: "9998-12-31", value: initialDay });
  const timeInput = createInput({ type: "time", value: initialTime === END_OF_DAY ? "" : initialTime?.slice(0, 5) });
  const getText = () => dayInput.value && `${dayInput.value}T${timeInput.value || END_OF_DAY}`;
  const initialText = getText();
  function getChanges() {
    if (!initialText && !dayInput.value && timeInput.value) throw new Error("the expiry has a time, but no day");
    if (getText() === initialText) return {};
    if (!getText()) return { expires_at: null };
    const date = new Date(getText());
    if (date <= Date.now()) throw new Error("the expiry is in the past, so it would erase at once");
    return { expires_at: date.toISOString() };
  }
  const element = h(
    "div.expiry",
    null,
    createField("Expires", dayInput),
    createField("At (optional)", timeInput),
    h("small", null, `${hint} With no time it is the end of that day, and with no day it is never.`),
  );
  return { element, getChanges };
}

/** Creates a row of filter fields that calls `applyFilters`, debounced, on input. */
export function createFilterBar(applyFilters, ...fields) {
  let timer;
  const createDebouncedHandler = (milliseconds) => (event) => {
    event.preventDefault();
    clearTimeout(timer);
    timer = setTimeout(applyFilters, milliseconds);
  };
  const handlers = { oninput: createDebouncedHandler(DEBOUNCE_MILLISECONDS), onsubmit: createDebouncedHandler(0) };
  return h("form.filters", { role: "search", ...handlers }, fields);
}

/** Marks the form around `element` as edited, for a change that fires no input event. */
export const markDraft = (element) => element.dispatchEvent(new Event("input", { bubbles: true }));

/**
 * Creates a form that calls `submit(write)` with its dialog locked, and displays any error. `write` is the form's
 * `createWriter()`. Unless `guardsDraft` is false, the dialog asks before it discards the form's input.
 */
export function createForm(content, actions, submit, { guardsDraft = true } = {}) {
  const [errorRegion, write] = [h("div"), createWriter()];
  async function onsubmit(event) {
    event.preventDefault();
    if (element.closest(".lockable").disabled) return;
    setChildren(errorRegion);
    try {
      await runLocked(element, () => submit(write));
      element.removeAttribute("data-draft");
    } catch (error) {
      setChildren(errorRegion, renderError(error));
      errorRegion.scrollIntoView({ block: "nearest" });
    }
  }
  const oninput = () => element.toggleAttribute("data-draft", guardsDraft);
  const element = h("form.stack", { onsubmit, oninput }, content, errorRegion, h("div.actions", null, actions));
  return element;
}

export const createSubmitButton = (label, variant = "primary") => h(`button.${variant}`, { type: "submit" }, label);
export const createCancelButton = (dialog) => createButton("Cancel", dialog.requestClose);

/** Asks for confirmation, then runs the irreversible `performAction(write)`. The user must type any `requiredText`. */
export function confirmAction({ title, warning, action, requiredText }, performAction) {
  const confirmationInput = createInput({ required: true });
  return openDialog(title, (dialog) =>
    createForm(
      [h("div.warning", null, warning), requiredText && createField("Type its name to confirm", confirmationInput)],
      [createCancelButton(dialog), createSubmitButton(action, "danger")],
      async (write) => {
        if (requiredText && confirmationInput.value !== requiredText) throw new Error("that is not its name");
        await performAction(write);
        dialog.close(true);
      },
      { guardsDraft: false },
    ),
  );
}

export function createDropZone(label, hint, onFiles) {
  const fileInput = h("input.unseen", { type: "file", multiple: true });
  const zone = h("label.drop", null, fileInput, h("strong", null, label), h("small", null, hint));
  const emitFiles = (files) => files.length && !fileInput.matches(":disabled") && onFiles([...files]);
  fileInput.addEventListener("change", () => {
    emitFiles(fileInput.files);
    fileInput.value = "";
  });
  for (const eventName of ["dragover", "dragleave", "drop"]) {
    zone.addEventListener(eventName, (event) => {
      event.preventDefault();
      zone.classList.toggle("over", eventName === "dragover");
      if (eventName === "drop") emitFiles(event.dataTransfer.files);
    });
  }
  return zone;
}
