// The dialogs that add a subject, and view and edit one.

import { ApiError, galleryEvents, getResource, isGoneError } from "../api.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { formatExpiry, formatMetadataValue, formatModality, formatPlural } from "../formatting.js";
import { openDialog, runLocked } from "./dialogs.js";
import { createConflictCheck, findChanges, normalizeExpiry } from "./edits.js";
import { createUploader } from "./enrollment.js";
import { createCancelButton, createExpiryField, createField, createForm, createSubmitButton } from "./forms.js";
import { createMetadataEditor } from "./metadata.js";
import { renderStoredPhoto } from "./photos.js";
import { loadRegion, renderBanner, renderError, showNotice } from "./states.js";
import {
  ID_IN_USE_MESSAGE,
  confirmPhotoDeletion,
  confirmSubjectDeletion,
  createIdInput,
  getSubjectRoute,
  openMergeDialog,
  openRenameDialog,
} from "./subject_actions.js";

const EXPIRY_HINT = "They stop matching then, and are erased.";
const PHOTOS_PER_PAGE = 12;

function renderPhotoGrid(gallery, subject, onChange) {
  if (!subject.photos.length) return h("p.muted", null, "No photos, so they never match.");
  const renderTile = (photo) =>
    h(
      "li",
      null,
      photo.imported
        ? h("div.picture", null, h("p", null, "Imported template"))
        : renderStoredPhoto(gallery, subject.subject_id, photo.id),
      h("small", null, formatModality(photo.modality)),
      createButton("Remove", () => confirmPhotoDeletion(gallery, subject.subject_id, photo.id).then(onChange), "quiet"),
    );
  const grid = h("ul.photos");
  const moreButton = createButton("Show more photos", showMorePhotos);
  function showMorePhotos() {
    const shownCount = grid.children.length;
    grid.append(...subject.photos.slice(shownCount, shownCount + PHOTOS_PER_PAGE).map(renderTile));
    moreButton.hidden = grid.children.length === subject.photos.length;
  }
  showMorePhotos();
  return [grid, moreButton];
}

/** Creates the form for the metadata and expiry of `subject`. `fetchLatest` resolves to its current state. */
function createDetailsForm(gallery, subject, fetchLatest, dialog) {
  const metadata = createMetadataEditor(subject.metadata);
  const expiry = createExpiryField(subject.expires_at, EXPIRY_HINT);
  const requireNoMetadataConflict = createConflictCheck(subject.metadata, (name, value) =>
    value === null ? `“${name}” was removed` : `“${name}” is now “${formatMetadataValue(value)}”`,
  );
  const requireNoExpiryConflict = createConflictCheck(
    normalizeExpiry(subject),
    (_, value) => `the expiry is now ${formatExpiry(value)}`,
  );
  return createForm([metadata.element, expiry.element], createSubmitButton("Save"), async (write) => {
    const [metadataChanges, json] = [findChanges(subject.metadata, metadata.getMetadata()), expiry.getChanges()];
    const latest = await fetchLatest();
    requireNoMetadataConflict(metadataChanges, latest.metadata);
    requireNoExpiryConflict(json, normalizeExpiry(latest));
    if (Object.keys(metadataChanges).length) json.metadata_patch = metadataChanges;
    if (Object.keys(json).length) {
      const route = getSubjectRoute(gallery, subject.subject_id);
      await write("PATCH", route, { json: { ...json, if_revision: latest.revision } });
      showNotice("Saved ", isolateText(subject.subject_id));
    }
    dialog.close();
  });
}

/** Renders the editor of `initialSubject`. It acts only on that person, even if their id is later given to another. */
function renderSubjectEditor(gallery, initialSubject, dialog) {
  const [errorRegion, photoRegion] = [h("div"), h("div.stack")];
  let subject = initialSubject;

  const showPhotos = () => setChildren(photoRegion, renderPhotoGrid(gallery, subject, refreshSubject));
  const listPhotoIds = ({ photos }) => photos.map((photo) => photo.id).join();

  async function fetchLatest() {
    const latest = await getResource(getSubjectRoute(gallery, subject.subject_id));
    if (latest.pseudonym !== subject.pseudonym) throw new ApiError({ reason: "SUBJECT_NOT_FOUND" }, 404);
    return latest;
  }

  function showFailure(error) {
    setChildren(errorRegion, renderError(error));
    if (!isGoneError(error)) return;
    // Remove the faces, but leave the fields, whose draft the user may want to copy.
    photoColumn.remove();
    actions.remove();
  }

  async function refreshSubject() {
    try {
      const previousPhotoIds = listPhotoIds(subject);
      subject = await fetchLatest();
      setChildren(errorRegion);
      if (listPhotoIds(subject) !== previousPhotoIds) showPhotos();
    } catch (error) {
      showFailure(error);
    }
  }

  /** Creates a button that opens `openAction` for the subject's current state, and closes the editor on success. */
  function createActionButton(label, openAction, variant) {
    async function runAction() {
      if (openAction !== confirmSubjectDeletion && !(await dialog.confirmDiscard())) return;
      const latest = await runLocked(actions, fetchLatest).catch(showFailure);
      if (latest && (await openAction(gallery, latest))) dialog.close();
    }
    return createButton(label, runAction, variant);
  }

  const uploader = createUploader(gallery, () => uploadForm.requestSubmit());
  const uploadForm = createForm(uploader.element, createSubmitButton("Enrol", "plain"), async (write) => {
    await uploader.enrollFiles(write, subject);
    await refreshSubject();
  });
  uploadForm.classList.add("uploader");
  const photoColumn = h("div.stack", null, photoRegion, uploadForm);
  const actions = h(
    "footer.actions",
    null,
    createActionButton("Erase person", confirmSubjectDeletion, "caution"),
    h("small", null, "In the audit log: ", h("code", null, subject.pseudonym)),
    createActionButton("Change id", openRenameDialog),
    createActionButton("Merge", openMergeDialog),
  );
  showPhotos();
  galleryEvents.addEventListener("change", refreshSubject, { signal: dialog.signal });
  return [
    errorRegion,
    h("div.person", null, photoColumn, createDetailsForm(gallery, subject, fetchLatest, dialog)),
    actions,
  ];
}

/** Opens the dialog that edits a subject. Resolves when it closes. */
export const openSubjectDialog = (gallery, subjectId) =>
  openDialog(
    isolateText(subjectId),
    (dialog) => {
      const body = h("div.stack");
      loadRegion(body, async (signal) =>
        renderSubjectEditor(gallery, await getResource(getSubjectRoute(gallery, subjectId), {}, signal), dialog),
      );
      return body;
    },
    "large",
  );

function createAddSubjectForm(gallery, dialog) {
  const [idInput, uploader, summary] = [createIdInput(), createUploader(gallery), h("div", { role: "status" })];
  const [metadata, expiry] = [createMetadataEditor({}), createExpiryField(null, EXPIRY_HINT)];
  const subjectFieldset = h(
    "fieldset.stack",
    null,
    createField("Id", idInput, "Unique in the gallery, such as a staff number."),
    metadata.element,
    expiry.element,
  );
  const closeButton = createCancelButton(dialog);
  const subject = { subject_id: "", pseudonym: "", photos: [] };

  async function submitSubject(write) {
    const isNew = !subject.pseudonym;
    subject.subject_id = idInput.value.trim();
    const fields = isNew ? { metadata: JSON.stringify(metadata.getMetadata()), ...expiry.getChanges() } : {};
    const enrollment = await uploader.enrollFiles(write, subject, fields).catch((error) => {
      throw error.reason === "ALREADY_EXISTS" ? new Error(`${ID_IN_USE_MESSAGE}; open them to add photos`) : error;
    });
    const newPhotos = enrollment.photos.filter((photo) => photo.status === "enrolled");
    subject.pseudonym = enrollment.pseudonym;
    subject.photos.push(...newPhotos.map((photo) => ({ id: photo.photo_id, modality: photo.modality })));
    subjectFieldset.disabled = true; // Later submissions only add photos.
    closeButton.textContent = "Done";
    const photoCount = formatPlural(subject.photos.length, "photo");
    setChildren(summary, renderBanner("good", [isolateText(subject.subject_id), ` is enrolled, with ${photoCount}.`]));
  }

  const content = [h("div.person", null, subjectFieldset, uploader.element), summary];
  return createForm(content, [closeButton, createSubmitButton("Enrol")], submitSubject);
}

/** Opens the dialog that enrolls a new subject. Resolves when it closes. */
export const openAddSubjectDialog = (gallery) =>
  openDialog("Add a person", (dialog) => createAddSubjectForm(gallery, dialog), "large");
