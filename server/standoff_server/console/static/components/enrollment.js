// Photo uploads. All files are checked together in a dry run, and none is stored while one has an open conflict.

import { callApi, encodePath } from "../api.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { describeError, formatModality } from "../formatting.js";
import { createDropZone, createField, createSelect, markDraft } from "./forms.js";
import { renderBadge } from "./layout.js";
import { renderCrop, renderFigures, renderFilePreview, renderPortrait, renderStoredPhoto } from "./photos.js";

const UNUSABLE_IMAGE_STATUS = 422;
const MODALITIES = ["face", "thermal", "body"];

const getConflictId = (result) => result.conflict && `${result.conflict} ${result.matches_subject_id}`;

/** Returns the most significant result of the file at `inputIndex`. A clip has one result for each chosen frame. */
function findResult({ photos }, inputIndex) {
  const results = photos.filter((photo) => photo.input_index === inputIndex);
  return results.find(getConflictId) ?? results.find((photo) => photo.status !== "refused") ?? results[0];
}

const renderRefusal = (error) => [renderBadge("Refused", "bad"), h("p", null, describeError(error))];

function renderResult(result, acceptedBadge) {
  if (result.status === "refused") return renderRefusal(result);
  if (result.status === "duplicate") return renderBadge("Already enrolled");
  return [
    acceptedBadge,
    result.matches_subject_id && h("p", null, "It also matches ", isolateText(result.matches_subject_id), "."),
    result.contradicts_subject && h("p", null, "It is unlike this person's other photos."),
  ];
}

/**
 * Creates the photo fields of a form. `onFiles` is called when files are added. `enrollFiles(write, subject, fields)`
 * stores the pending files, and resolves to the Enrollment. A `subject` without a pseudonym must not exist yet.
 */
export function createUploader(gallery, onFiles) {
  const list = h("ul.uploads");
  const modalitySelect = createSelect(MODALITIES.map((modality) => [modality, formatModality(modality)]));
  let uploads = []; // those that are not stored yet
  let unresolvedSubjectId = null; // of a write that may have been applied

  function createUpload(file) {
    const upload = { file, outcome: h("div.outcome", null, renderBadge("Ready")), acceptedConflictId: null };
    function removeUpload() {
      uploads = uploads.filter((other) => other !== upload);
      item.remove();
    }
    upload.removeButton = createButton("Leave out", removeUpload, "quiet");
    const title = h("header", null, h("strong", null, isolateText(file.name)), upload.removeButton);
    const item = h("li.upload", null, renderFilePreview(file), title, upload.outcome);
    list.append(item);
    return upload;
  }

  function addFiles(files) {
    uploads.push(...files.map(createUpload));
    markDraft(list);
    onFiles?.();
  }

  /** Returns the explanation of a conflict, and the caption and picture of the other face. */
  function describeConflict(result, dryRun, subject) {
    const { matches_subject_id: otherId, conflicting_input_index: otherIndex } = result;
    if (result.conflict === "MISFILED") {
      return [
        ["This looks like ", isolateText(otherId), ", who is already enrolled."],
        [isolateText(otherId), renderStoredPhoto(gallery, otherId, result.matches_photo_id)],
      ];
    }
    if (otherIndex == null) {
      return ["This does not look like their other photos.", ["Enrolled", renderPortrait(gallery, subject)]];
    }
    const otherResult = dryRun.photos.find((photo) => photo.input_index === otherIndex && photo !== result) ?? result;
    return [
      "These seem to be two different people.",
      [isolateText(uploads[otherIndex].file.name), renderCrop(otherResult.crop, "The other photo")],
    ];
  }

  function renderConflict(upload, result, dryRun, subject) {
    const [explanation, otherFigure] = describeConflict(result, dryRun, subject);
    function acceptConflict() {
      upload.acceptedConflictId = getConflictId(result);
      list.closest("form").requestSubmit();
    }
    return [
      renderBadge("Check this", "warn"),
      h("p", null, explanation),
      renderFigures(["This photo", renderCrop(result.crop, "This photo")], otherFigure),
      createButton("Enrol anyway", acceptConflict),
    ];
  }

  /** Shows why each file is unusable. A request whose files are all refused reports only the first reason. */
  async function showRefusals(checkFiles) {
    for (const { file, outcome } of uploads) {
      await checkFiles([file]).catch((error) => {
        if (error.status !== UNUSABLE_IMAGE_STATUS) throw error;
        setChildren(outcome, renderRefusal(error));
      });
    }
  }

  /** Shows the results of `dryRun`, and throws if a conflict has not been accepted. */
  function requireNoOpenConflict(dryRun, subject) {
    let hasOpenConflict = false;
    uploads.forEach((upload, index) => {
      const result = findResult(dryRun, index);
      const isOpenConflict = result.conflict && getConflictId(result) !== upload.acceptedConflictId;
      hasOpenConflict ||= isOpenConflict;
      setChildren(
        upload.outcome,
        isOpenConflict ? renderConflict(upload, result, dryRun, subject) : renderResult(result, renderBadge("Ready")),
      );
    });
    if (hasOpenConflict) {
      throw new Error("nothing was saved yet. Compare the marked photos, then leave them out or enrol them anyway");
    }
  }

  function finishUploads(enrollment) {
    uploads.forEach((upload, index) => {
      upload.removeButton.remove();
      setChildren(upload.outcome, renderResult(findResult(enrollment, index), renderBadge("Enrolled", "good")));
    });
    [uploads, unresolvedSubjectId] = [[], null];
    return enrollment;
  }

  async function enrollFiles(write, subject, fields) {
    if (!uploads.length) throw new Error("add a photo first");
    const route = encodePath`/galleries/${gallery}/subjects/${subject.subject_id}/photos`;
    const files = uploads.map(({ file }) => file);
    const form = { ...fields, modality: modalitySelect.value, if_pseudonym: subject.pseudonym };
    const isRepetition = unresolvedSubjectId === subject.subject_id;
    const checkFiles = (image) =>
      callApi("POST", route, {
        form: { ...form, image, dry_run: true, insist: true, if_new: !subject.pseudonym && !isRepetition },
      });

    const dryRun = await checkFiles(files).catch(async (error) => {
      if (error.status !== UNUSABLE_IMAGE_STATUS) throw error;
      await showRefusals(checkFiles);
      throw new Error("no photo was usable, so nothing was saved");
    });
    if (isRepetition && !dryRun.photos.some((photo) => photo.status === "enrolled")) {
      // All usable photos are duplicates, so the unanswered write was applied.
      for (const photo of dryRun.photos) if (photo.status === "duplicate") photo.status = "enrolled";
      return finishUploads(dryRun);
    }
    requireNoOpenConflict(dryRun, subject);
    try {
      const conditions = { if_new: !subject.pseudonym, insist: dryRun.photos.some(getConflictId) };
      return finishUploads(await write("POST", route, { form: { ...form, image: files, ...conditions } }));
    } catch (error) {
      if (error.isOutcomeUnknown) unresolvedSubjectId = subject.subject_id;
      throw error;
    }
  }

  const element = h(
    "div.stack",
    null,
    createField("Kind of new photos", modalitySelect),
    createDropZone("Add photos or a clip", "Drop them here, or choose files", addFiles),
    list,
  );
  // Choosing a modality alone is not a draft.
  modalitySelect.addEventListener("input", (event) => event.stopPropagation());
  return { element, enrollFiles };
}
