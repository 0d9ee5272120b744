// The Keys page: create and revoke API keys.

import { encodePath, getResource } from "../api.js";
import { openDialog } from "../components/dialogs.js";
import {
  confirmAction,
  createCancelButton,
  createField,
  createForm,
  createInput,
  createSubmitButton,
} from "../components/forms.js";
import { renderBadge, renderHeading, renderPlaceholder, renderTable } from "../components/layout.js";
import { loadRegion, renderEmptyState, showWarning } from "../components/states.js";
import { createButton, h, isolateText } from "../dom.js";
import { formatCount } from "../formatting.js";

const ROLES = {
  review: "See sightings and kept matches, and confirm or reject them",
  match: "Identify and verify",
  enroll: "Add, see, change and erase people",
  audit: "Read the audit log",
  export: "Take templates and candidates' crops",
  admin: "All of these, galleries and keys",
};

/** Creates a fieldset of checkboxes from `options`, which are `[value, hint]` pairs. */
function createCheckboxGroup(legend, options) {
  const checkboxes = options.map(([value]) => h("input", { type: "checkbox", value }));
  const element = h(
    "fieldset",
    null,
    h("legend", null, legend),
    options.map(([value, hint], index) =>
      h("label.choice", null, checkboxes[index], isolateText(value), h("small", null, hint)),
    ),
  );
  return {
    element,
    getSelectedValues: () => checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value),
  };
}

function openCreateKeyDialog(galleries) {
  const nameInput = createInput({ required: true, maxlength: 256 });
  const roles = createCheckboxGroup("Roles", Object.entries(ROLES));
  const galleryScope = createCheckboxGroup(
    "Only in these galleries (none is all)",
    galleries.map((gallery) => [gallery.name]),
  );
  const rateLimitInput = createInput({ type: "number", min: 0, step: "any" });
  const fields = [
    createField("Name", nameInput, "What the audit log calls its holder. Give each person their own."),
    roles.element,
    galleries.length > 0 && galleryScope.element,
    createField("Calls a second", rateLimitInput, "Empty is unlimited."),
  ];
  const warningByName = new Map(); // for keys whose creation got no response

  async function createKey(write) {
    const json = {
      name: nameInput.value.trim(),
      roles: roles.getSelectedValues(),
      galleries: galleryScope.getSelectedValues(),
      rate_limit: Number(rateLimitInput.value),
    };
    if (!json.roles.length) throw new Error("choose at least one role");
    try {
      const { secret } = await write("POST", "/keys", { json });
      warningByName.get(json.name)?.remove();
      return secret;
    } catch (error) {
      if (error.isOutcomeUnknown && !warningByName.has(json.name)) {
        const warning = ["The key ", isolateText(json.name), " may exist, though nobody saw it. If so, revoke it."];
        warningByName.set(json.name, showWarning(warning));
      }
      throw error;
    }
  }
  return openDialog("New key", (dialog) =>
    createForm(fields, [createCancelButton(dialog), createSubmitButton("Create")], async (write) =>
      dialog.close(await createKey(write)),
    ),
  );
}

function showSecret(secret) {
  const secretInput = createInput({ readonly: true, value: secret, onfocus: () => secretInput.select() });
  const field = createField("Key", secretInput, "It is shown this once. The server keeps only its hash.");
  const copyStatus = h("small", { role: "status" });
  field.dataset.draft = "The key has not been copied, and cannot be shown again.";
  async function copySecret() {
    try {
      await navigator.clipboard.writeText(secret);
      copyStatus.textContent = "Copied";
      delete field.dataset.draft;
    } catch {
      copyStatus.textContent = "This browser does not allow that. Copy the selected text instead.";
      secretInput.focus();
    }
  }
  return openDialog("Copy the key now", (dialog) => [
    field,
    h(
      "div.actions",
      null,
      copyStatus,
      createButton("Copy", copySecret),
      createButton("Done", () => dialog.close(), "primary"),
    ),
  ]);
}

function renderGalleryScope({ galleries, deleted_galleries: deletedGalleries }) {
  if (!galleries.length) return renderPlaceholder("All");
  return galleries.map((name, index) => [
    index > 0 && ", ",
    isolateText(name),
    deletedGalleries.includes(name) && renderPlaceholder(" (erased)"),
  ]);
}

export function renderKeysPage({ galleries }) {
  const region = h("div");

  async function addKey() {
    const secret = await openCreateKeyDialog(galleries);
    if (secret) showSecret(secret);
    reloadKeys();
  }

  async function revokeKey({ name }) {
    const warning = [isolateText(name), " stops working at once, and whoever signed in with it is signed out."];
    const confirmation = { title: "Revoke this key?", warning, action: "Revoke key" };
    await confirmAction(confirmation, (write) => write("DELETE", encodePath`/keys/${name}`));
    reloadKeys();
  }

  const columns = {
    Name: (key) => h("strong", null, isolateText(key.name)),
    Roles: (key) =>
      h(
        "div.buttons",
        null,
        key.roles.map((role) => renderBadge(role)),
      ),
    Galleries: renderGalleryScope,
    "Calls a second": (key) => (key.rate_limit ? formatCount(key.rate_limit) : renderPlaceholder("Unlimited")),
    Actions: (key) =>
      key.revoked ? renderBadge("Revoked", "bad") : createButton("Revoke", () => revokeKey(key), "caution"),
  };
  const reloadKeys = () =>
    loadRegion(region, async (signal) => {
      const keys = await getResource("/keys", {}, signal);
      return keys.length
        ? renderTable(columns, keys)
        : renderEmptyState("No keys yet", "Only the server's own admin key works.");
    });
  reloadKeys();
  return [
    renderHeading("Keys", "One for each person and each program", createButton("New key", addKey, "primary")),
    region,
  ];
}
