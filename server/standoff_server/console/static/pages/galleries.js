// The Galleries page: create, update and erase galleries.

import { LONG_TIMEOUT_MILLISECONDS, encodePath, getResource } from "../api.js";
import { askQuestion, openDialog } from "../components/dialogs.js";
import { createConflictCheck, findChanges, normalizeExpiry } from "../components/edits.js";
import {
  confirmAction,
  createCancelButton,
  createExpiryField,
  createField,
  createForm,
  createInput,
  createSelect,
  createSubmitButton,
} from "../components/forms.js";
import { renderHeading, renderPlaceholder, renderTable } from "../components/layout.js";
import { renderEmptyState, showWarning } from "../components/states.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import {
  describeError,
  formatCount,
  formatDateTime,
  formatDuration,
  formatExpiry,
  formatOdds,
  formatPlural,
} from "../formatting.js";

const HOUR_SECONDS = 3600;
const DAY_SECONDS = 24 * HOUR_SECONDS;
const DURATION_CHOICES = [0, HOUR_SECONDS, 12 * HOUR_SECONDS, ...[1, 3, 7, 30].map((days) => days * DAY_SECONDS)];
const NEW_GALLERY = { default_fpir: 0.001, review_seconds: 0, sighting_seconds: 0, body_lifetime_seconds: 0 };
// `records` names what a shorter duration erases.
const DURATION_SETTINGS = {
  review_seconds: {
    label: "Keep matches for review",
    hint: "With a picture of who was seen.",
    zeroLabel: "Not at all",
    records: "kept matches",
  },
  sighting_seconds: {
    label: "Keep sightings",
    hint: "Who was matched, where and when, with no picture.",
    zeroLabel: "Not at all",
    records: "sightings",
    extraChoices: [90 * DAY_SECONDS, 365 * DAY_SECONDS],
  },
  body_lifetime_seconds: { label: "Keep body photos", zeroLabel: "As long as the person" },
};

const getGalleryRoute = (gallery) => encodePath`/galleries/${gallery.name}`;
const formatSetting = (name, seconds) => (seconds ? formatDuration(seconds) : DURATION_SETTINGS[name].zeroLabel);

function createDurationSelect(name, currentSeconds) {
  const choices = new Set([...DURATION_CHOICES, ...(DURATION_SETTINGS[name].extraChoices ?? []), currentSeconds]);
  return createSelect(
    [...choices].sort((a, b) => a - b).map((seconds) => [seconds, formatSetting(name, seconds)]),
    currentSeconds,
  );
}

/** Creates the settings' fields. `getChanges()` returns those that differ from `gallery`. */
function createSettingsFields(gallery) {
  const fpirInput = createInput({
    type: "number",
    required: true,
    min: 0,
    max: 1,
    step: "any",
    value: gallery.default_fpir,
  });
  const selects = Object.keys(DURATION_SETTINGS).map((name) => [name, createDurationSelect(name, gallery[name])]);
  const expiry = createExpiryField(gallery.expires_at, "The gallery and everyone in it are erased then.");
  const getValues = () =>
    Object.fromEntries([["default_fpir", fpirInput], ...selects].map(([name, { value }]) => [name, Number(value)]));
  const initialValues = getValues();
  function getChanges() {
    if (!(fpirInput.valueAsNumber > 0 && fpirInput.valueAsNumber < 1)) {
      throw new Error("the false-match rate must be more than 0 and less than 1");
    }
    return { ...findChanges(initialValues, getValues()), ...expiry.getChanges() };
  }
  const elements = [
    createField(
      "False-match rate",
      fpirInput,
      "The accepted chance that a stranger matches anyone: 0.001 is 1 in 1,000.",
    ),
    selects.map(([name, select]) => createField(DURATION_SETTINGS[name].label, select, DURATION_SETTINGS[name].hint)),
    expiry.element,
  ];
  return { elements, getChanges };
}

function openCreateGalleryDialog() {
  const [nameInput, settings] = [createInput({ required: true, maxlength: 256 }), createSettingsFields(NEW_GALLERY)];
  return openDialog("New gallery", (dialog) =>
    createForm(
      [createField("Name", nameInput), settings.elements],
      [createCancelButton(dialog), createSubmitButton("Create")],
      async (write) => {
        await write("POST", "/galleries", {
          json: { name: nameInput.value.trim(), ...NEW_GALLERY, ...settings.getChanges() },
        });
        dialog.close();
      },
    ),
  );
}

function describeSetting(name, value) {
  if (name === "default_fpir") return `the false-match rate is now ${value}`;
  if (name === "expires_at") return `the expiry is now ${formatExpiry(value)}`;
  return `“${DURATION_SETTINGS[name].label}” is now “${formatSetting(name, value)}”`;
}

/** Asks first if `changes` shortens a retention of `gallery`. Resolves to whether to continue. */
async function confirmShorterRetention(gallery, changes) {
  const losses = Object.entries(DURATION_SETTINGS)
    .filter(([name, { records }]) => records && changes[name] < gallery[name])
    .map(([name, { records }]) =>
      changes[name] ? `${records} older than ${formatDuration(changes[name])}` : `all ${records}`,
    );
  const warning = `This erases ${losses.join(", and ")}, for good.`;
  return !losses.length || askQuestion({ title: "Erase what is kept?", warning, action: "Erase and save" });
}

function openEditGalleryDialog(gallery) {
  const settings = createSettingsFields(gallery);
  const requireNoConflict = createConflictCheck(normalizeExpiry(gallery), describeSetting);
  return openDialog(isolateText(gallery.name), (dialog) =>
    createForm(settings.elements, [createCancelButton(dialog), createSubmitButton("Save")], async (write) => {
      const changes = settings.getChanges();
      const latest = await getResource(getGalleryRoute(gallery));
      requireNoConflict(changes, normalizeExpiry(latest));
      if (!(await confirmShorterRetention(latest, changes))) throw new Error("nothing was saved");
      const json = { ...changes, if_revision: latest.revision };
      await write("PATCH", getGalleryRoute(gallery), { json, timeout: LONG_TIMEOUT_MILLISECONDS });
      dialog.close();
    }),
  );
}

/** Asks for confirmation. The server erases the gallery only if it still has the size that the warning states. */
function confirmGalleryDeletion(initialGallery) {
  const warning = h("span");
  let conditions;
  function showGallery({ name, subjects, revision }) {
    conditions = { if_revision: revision, if_subjects: subjects };
    setChildren(
      warning,
      isolateText(name),
      ` is erased for good, with its ${formatPlural(subjects, "person", "people")}.`,
    );
  }
  showGallery(initialGallery);
  const route = getGalleryRoute(initialGallery);
  return confirmAction(
    { title: "Erase this gallery?", warning, action: "Erase gallery", requiredText: initialGallery.name },
    (write) =>
      write("DELETE", route, { query: conditions, timeout: LONG_TIMEOUT_MILLISECONDS }).catch(async (error) => {
        if (error.reason === "REVISION_MISMATCH") showGallery(await getResource(route));
        throw error;
      }),
  );
}

const renderRetention = (seconds) => (seconds ? formatDuration(seconds) : renderPlaceholder("Not at all"));

export function renderGalleriesPage({ galleries, signal, rerender }) {
  let isOpening = false;
  /** Creates a click handler that calls `openAction` with the current state of `gallery`, not the table's. */
  const createClickHandler = (openAction, gallery) => async () => {
    if (isOpening) return;
    isOpening = true;
    const latest = await getResource(getGalleryRoute(gallery), {}, signal).catch((error) => {
      if (!signal.aborted) showWarning(describeError(error));
    });
    isOpening = false;
    if (latest) await openAction(latest);
    if (!signal.aborted) rerender();
  };
  const columns = {
    Name: (gallery) => h("strong", null, isolateText(gallery.name)),
    People: (gallery) => formatCount(gallery.subjects),
    "False-match rate": (gallery) => formatOdds(gallery.default_fpir),
    "Matches kept": (gallery) => renderRetention(gallery.review_seconds),
    "Sightings kept": (gallery) => renderRetention(gallery.sighting_seconds),
    Expires: (gallery) =>
      gallery.expires_at ? h("time", null, formatDateTime(gallery.expires_at)) : renderPlaceholder("Never"),
    Actions: (gallery) =>
      h(
        "div.buttons",
        null,
        createButton("Edit", createClickHandler(openEditGalleryDialog, gallery)),
        createButton("Erase", createClickHandler(confirmGalleryDeletion, gallery), "caution"),
      ),
  };
  return [
    renderHeading(
      "Galleries",
      "Each is searched as one",
      createButton("New gallery", () => openCreateGalleryDialog().then(rerender), "primary"),
    ),
    galleries.length
      ? renderTable(columns, galleries)
      : renderEmptyState("No galleries yet", "Create one, and then add people to it."),
  ];
}
