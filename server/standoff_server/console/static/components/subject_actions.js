// The dialogs that rename, merge and erase a subject, or erase a photo. Each resolves to true if it did so.

import { LONG_TIMEOUT_MILLISECONDS, encodePath, getResource } from "../api.js";
import { h, isolateText } from "../dom.js";
import { openDialog } from "./dialogs.js";
import {
  confirmAction,
  createCancelButton,
  createField,
  createForm,
  createInput,
  createSubmitButton,
} from "./forms.js";
import { renderMetadataLine } from "./layout.js";
import { renderFigures, renderPortrait } from "./photos.js";
import { showNotice } from "./states.js";

export const ID_IN_USE_MESSAGE = "someone has this id already";

export const getSubjectRoute = (gallery, subjectId) => encodePath`/galleries/${gallery}/subjects/${subjectId}`;
export const createIdInput = (value) => createInput({ required: true, maxlength: 256, value });

export const confirmPhotoDeletion = (gallery, subjectId, photoId) =>
  confirmAction(
    {
      title: "Remove this photo?",
      warning: ["It is erased for good. ", isolateText(subjectId), " stays enrolled."],
      action: "Remove photo",
    },
    (write) => write("DELETE", `${getSubjectRoute(gallery, subjectId)}/photos/${photoId}`),
  );

export function confirmSubjectDeletion(gallery, { subject_id: subjectId, revision }) {
  const warning = [
    isolateText(subjectId),
    " is erased for good, with their photos, details, kept matches and sightings. ",
    "A restore does not bring them back.",
  ];
  return confirmAction({ title: "Erase this person?", warning, action: "Erase" }, async (write) => {
    await write("DELETE", getSubjectRoute(gallery, subjectId), { query: { if_revision: revision } });
    showNotice("Erased ", isolateText(subjectId));
  });
}

export function openRenameDialog(gallery, { subject_id: subjectId, revision }) {
  const idInput = createIdInput(subjectId);
  return openDialog("Change the id", (dialog) =>
    createForm(
      createField("New id", idInput, "Their photos, matches and audit trail stay with them."),
      [createCancelButton(dialog), createSubmitButton("Change id")],
      async (write) => {
        const json = { new_subject_id: idInput.value.trim(), if_revision: revision };
        await write("POST", `${getSubjectRoute(gallery, subjectId)}/rename`, { json }).catch((error) => {
          throw error.reason === "ALREADY_EXISTS" ? new Error(ID_IN_USE_MESSAGE) : error;
        });
        showNotice(isolateText(subjectId), " is now ", isolateText(json.new_subject_id));
        dialog.close(true);
      },
    ),
  );
}

function confirmMerge(gallery, subject, target) {
  const toFigure = (record) => [
    isolateText(record.subject_id),
    [renderPortrait(gallery, record), renderMetadataLine(record.metadata)],
  ];
  const warning = [
    renderFigures(toFigure(subject), toFigure(target)),
    h(
      "p",
      null,
      "Only ",
      isolateText(target.subject_id),
      " remains, with the photos, matches and audit trail of both. This cannot be undone.",
    ),
  ];
  return confirmAction({ title: "Are these the same person?", warning, action: "Merge" }, async (write) => {
    const options = { json: { into_subject_id: target.subject_id }, timeout: LONG_TIMEOUT_MILLISECONDS };
    await write("POST", `${getSubjectRoute(gallery, subject.subject_id)}/merge`, options);
    showNotice("Merged ", isolateText(subject.subject_id), " into ", isolateText(target.subject_id));
  });
}

export function openMergeDialog(gallery, subject) {
  const idInput = createIdInput();
  return openDialog("Merge into another record", (dialog) =>
    createForm(
      createField("Id of the record to keep", idInput, "For a person who was enrolled twice."),
      [createCancelButton(dialog), createSubmitButton("Compare")],
      async () => {
        const targetId = idInput.value.trim();
        if (targetId === subject.subject_id) throw new Error("that is this record's own id");
        const target = await getResource(getSubjectRoute(gallery, targetId)).catch((error) => {
          throw error.reason === "SUBJECT_NOT_FOUND" ? new Error("nobody has this id") : error;
        });
        if (await confirmMerge(gallery, subject, target)) dialog.close(true);
      },
      { guardsDraft: false },
    ),
  );
}
