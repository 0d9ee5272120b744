// The People page: search and paginate the enrolled subjects.

import { encodePath, galleryEvents, getResource } from "../api.js";
import { createField, createFilterBar, createInput } from "../components/forms.js";
import {
  createPagedList,
  renderHeading,
  renderMetadataLine,
  renderPlaceholder,
  renderTable,
} from "../components/layout.js";
import { renderEmptyState } from "../components/states.js";
import { openAddSubjectDialog, openSubjectDialog } from "../components/subject.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { formatCount, formatDateTime, formatPlural } from "../formatting.js";

export function renderPeoplePage({ gallery, signal: pageSignal }) {
  const searchInput = createInput({ type: "search", placeholder: "Part of an id, or of any detail" });
  const subjectCountLabel = h("span");

  async function fetchPage(pageToken, signal) {
    const query = { query: searchInput.value.trim(), page_token: pageToken, page_size: 50 };
    const [page, latestGallery] = await Promise.all([
      getResource(encodePath`/galleries/${gallery.name}/subjects`, query, signal),
      getResource(encodePath`/galleries/${gallery.name}`, {}, signal),
    ]);
    setChildren(subjectCountLabel, `${formatPlural(latestGallery.subjects, "person", "people")} enrolled`);
    return [page.subjects, page.next_page_token];
  }

  /** Opens a subject's dialog, then reloads the table and restores the keyboard focus. */
  async function openSubject({ subject_id: id }) {
    await openSubjectDialog(gallery.name, id);
    await list.reload();
    if (document.activeElement !== document.body) return;
    const links = [...list.element.querySelectorAll("button.link")];
    (links.find((link) => link.textContent === id) ?? list.element).focus();
  }

  const columns = {
    Id: (subject) =>
      createButton(isolateText(subject.subject_id), () => openSubject(subject), "link", {
        "data-key": subject.subject_id,
      }),
    Details: (subject) =>
      Object.keys(subject.metadata).length ? renderMetadataLine(subject.metadata) : renderPlaceholder(),
    Photos: (subject) => formatCount(subject.photos.length),
    Expires: (subject) =>
      subject.expires_at ? h("time", null, formatDateTime(subject.expires_at)) : renderPlaceholder("Never"),
  };
  const renderNoSubjects = () =>
    searchInput.value.trim()
      ? renderEmptyState("Nobody found", "No id or detail holds all of those words.")
      : renderEmptyState("Nobody is enrolled", "Add a person here, or load a whole list with standoff enroll.");
  const list = createPagedList(fetchPage, (subjects) =>
    subjects.length ? renderTable(columns, subjects) : renderNoSubjects(),
  );
  list.restart();
  galleryEvents.addEventListener("change", list.reload, { signal: pageSignal });

  const addSubject = () => openAddSubjectDialog(gallery.name).then(list.reload);
  return [
    renderHeading("People", subjectCountLabel, createButton("Add a person", addSubject, "primary")),
    createFilterBar(list.restart, createField("Find", searchInput)),
    list.element,
  ];
}
