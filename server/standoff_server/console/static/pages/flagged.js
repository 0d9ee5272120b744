// The Flagged page: stored photos that fail the current enrollment checks.

import { encodePath, galleryEvents, getResource } from "../api.js";
import { createPagedList, renderBadge, renderHeading } from "../components/layout.js";
import { renderFigures, renderStoredPhoto } from "../components/photos.js";
import { renderBanner, renderEmptyState } from "../components/states.js";
import { openSubjectDialog } from "../components/subject.js";
import { confirmPhotoDeletion } from "../components/subject_actions.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { describeError, formatIdentifier, formatPlural } from "../formatting.js";

export function renderFlaggedPage({ gallery, signal: pageSignal }) {
  const progress = h("div");

  async function fetchPage(pageToken, signal) {
    const page = await getResource(
      encodePath`/galleries/${gallery.name}/flagged-photos`,
      { page_token: pageToken },
      signal,
    );
    setChildren(
      progress,
      page.unchecked > 0 &&
        renderBanner(
          "warn",
          `The server has ${formatPlural(page.unchecked, "photo")} still to check.`,
          createButton("Refresh", list.reload),
        ),
    );
    return [page.photos, page.next_page_token];
  }

  // Each photo read is audited, so fetch a photo only when it scrolls into view.
  function renderLazyPhoto(subjectId, photoId) {
    const placeholder = h("div.picture");
    const observer = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      placeholder.replaceWith(renderStoredPhoto(gallery.name, subjectId, photoId));
    });
    observer.observe(placeholder);
    return placeholder;
  }

  function renderItem(photo) {
    const removePhoto = async () =>
      (await confirmPhotoDeletion(gallery.name, photo.subject_id, photo.photo_id)) && list.reload();
    return h(
      "li.card",
      null,
      photo.matches_photo_id
        ? renderFigures(
            ["This photo", renderLazyPhoto(photo.subject_id, photo.photo_id)],
            [isolateText(photo.matches_subject_id), renderLazyPhoto(photo.matches_subject_id, photo.matches_photo_id)],
          )
        : renderLazyPhoto(photo.subject_id, photo.photo_id),
      h(
        "div.stack",
        null,
        h("h2", null, isolateText(photo.subject_id), renderBadge(formatIdentifier(photo.reason), "warn")),
        h("p", null, describeError(photo)),
        h(
          "div.buttons",
          null,
          createButton("Open person", () => openSubjectDialog(gallery.name, photo.subject_id).then(list.reload)),
          createButton("Remove", removePhoto, "caution"),
        ),
      ),
    );
  }

  const list = createPagedList(fetchPage, (photos) =>
    photos.length
      ? h("ul.flagged", null, photos.map(renderItem))
      : renderEmptyState("No photos are flagged", "Every stored photo that has been checked is sound."),
  );
  list.restart();
  galleryEvents.addEventListener("change", list.reload, { signal: pageSignal });
  return [
    renderHeading("Flagged photos", "They may cause false matches. Replace or remove each one."),
    progress,
    list.element,
  ];
}
