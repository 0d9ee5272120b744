// The Sightings page: the record of who was matched where, and its CSV export.

import { buildUrl, encodePath, galleryEvents, getResource } from "../api.js";
import { renderCameraName, renderRecordingBadge } from "../components/comparison.js";
import { createField, createFilterBar, createInput } from "../components/forms.js";
import { createPagedList, renderBadge, renderHeading, renderPlaceholder, renderTable } from "../components/layout.js";
import { renderEmptyState } from "../components/states.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { formatDateTime, formatDuration, formatOffset, getDayRange } from "../formatting.js";

const renderTime = (time, offset) => (time ? h("time", null, formatDateTime(time)) : formatOffset(offset));

const COLUMNS = {
  Person: (sighting) => h("strong", null, isolateText(sighting.subject_id)),
  Camera: (sighting) => renderCameraName(sighting.camera),
  From: (sighting) => renderTime(sighting.start, sighting.start_offset),
  To: (sighting) => renderTime(sighting.end, sighting.end_offset),
  Remarks: (sighting) =>
    sighting.rejected || sighting.recording
      ? h("div.buttons", null, sighting.rejected && renderBadge("Rejected", "bad"), renderRecordingBadge(sighting))
      : renderPlaceholder(),
};

export function renderSightingsPage({ gallery, signal }) {
  const route = encodePath`/galleries/${gallery.name}/sightings`;
  const [subjectInput, cameraInput] = [
    createInput({ type: "search" }),
    createInput({ type: "search", list: "cameras" }),
  ];
  const [firstDay, lastDay] = [createInput({ type: "date" }), createInput({ type: "date" })];
  const cameraList = h("datalist", { id: "cameras" });
  const cameraNames = new Set();

  const getFilters = () => ({
    subject_query: subjectInput.value.trim(),
    camera: cameraInput.value.trim(),
    since: getDayRange(firstDay.value).since,
    until: getDayRange(lastDay.value).until,
  });

  async function fetchPage(pageToken, requestSignal) {
    const page = await getResource(route, { ...getFilters(), page_token: pageToken, page_size: 50 }, requestSignal);
    for (const { camera } of page.sightings) cameraNames.add(camera);
    setChildren(
      cameraList,
      [...cameraNames].sort().map((value) => h("option", { value })),
    );
    return [page.sightings, page.next_page_token];
  }

  // A link lets the browser stream the file to disk.
  const exportCsv = () => h("a", { href: buildUrl(`${route}.csv`, getFilters()), download: "sightings.csv" }).click();

  const renderNoSightings = () =>
    gallery.sighting_seconds
      ? renderEmptyState("No sightings", "None that is kept fits these filters.")
      : renderEmptyState(
          "This gallery keeps no sightings",
          "An admin can set how long they are kept, under Galleries.",
        );
  const list = createPagedList(fetchPage, (sightings) =>
    sightings.length ? renderTable(COLUMNS, sightings) : renderNoSightings(),
  );
  list.restart();
  galleryEvents.addEventListener("change", list.reload, { signal });

  const retention = gallery.sighting_seconds > 0 && `, kept for ${formatDuration(gallery.sighting_seconds)}`;
  return [
    renderHeading("Sightings", ["Who was matched, where and when", retention], createButton("Export CSV", exportCsv)),
    createFilterBar(
      list.restart,
      createField("Person", subjectInput),
      createField("Camera", cameraInput),
      createField("First day", firstDay),
      createField("Last day", lastDay),
    ),
    cameraList,
    list.element,
  ];
}
