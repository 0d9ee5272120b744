// The History page: stored reviews, filtered by subject, camera, day and state.

import { encodePath, galleryEvents, getResource } from "../api.js";
import {
  createComparisonView,
  pollReviewSummary,
  renderCameraName,
  renderRecordingBadge,
  renderStateBadge,
} from "../components/comparison.js";
import { openDialog } from "../components/dialogs.js";
import { createField, createFilterBar, createInput, createSelect } from "../components/forms.js";
import { createPagedList, renderBadge, renderHeading, renderPlaceholder, renderTable } from "../components/layout.js";
import { renderEmptyState } from "../components/states.js";
import { hasVerdict, verdictEvents } from "../components/verdicts.js";
import { createButton, h, isolateText } from "../dom.js";
import { formatDateTime, formatDuration, formatMatchTime, formatOdds, getDayRange } from "../formatting.js";

const STATES = [
  ["", "Any"],
  ["waiting", "Waiting"],
  ["confirmed", "Confirmed"],
  ["rejected", "Rejected"],
];

const openReview = (review) =>
  openDialog(
    "Match",
    (dialog) => {
      const viewer = createComparisonView({ onVerdict: dialog.close });
      viewer.showReview(review);
      let isFirstPoll = true;
      const poll = pollReviewSummary(dialog.signal, async () => {
        if (!isFirstPoll) await viewer.refreshReview();
        isFirstPoll = false;
      });
      return [poll.element, viewer.element];
    },
    "large",
  );

const COLUMNS = {
  Person: (review) =>
    createButton(isolateText(review.subject_id), () => openReview(review), "link", { "data-key": review.id }),
  Time: (review) =>
    h("div.buttons", null, h("time", null, formatMatchTime(review, formatDateTime)), renderRecordingBadge(review)),
  Camera: (review) => renderCameraName(review.camera),
  "A stranger's chance": (review) => formatOdds(review.false_match_probability),
  State: (review) =>
    review.state === "waiting" && hasVerdict(review) ? renderBadge("Being saved") : renderStateBadge(review.state),
  Reviewer: (review) => (review.reviewer ? isolateText(review.reviewer) : renderPlaceholder()),
  Note: (review) => (review.note ? h("span.details", null, isolateText(review.note)) : renderPlaceholder()),
};

export function renderHistoryPage({ gallery, signal }) {
  const [subjectInput, day] = [createInput({ type: "search" }), createInput({ type: "date" })];
  const [camera, state] = [createSelect([["", "Any"]]), createSelect(STATES)];

  async function fetchPage(pageToken, requestSignal) {
    const query = { subject_query: subjectInput.value.trim(), camera: camera.value, state: state.value };
    const page = await getResource(
      encodePath`/galleries/${gallery.name}/reviews`,
      { ...query, ...getDayRange(day.value), page_token: pageToken, page_size: 50 },
      requestSignal,
    );
    return [page.reviews, page.next_page_token];
  }

  const list = createPagedList(fetchPage, (reviews) =>
    reviews.length
      ? renderTable(COLUMNS, reviews)
      : renderEmptyState("No matches", "None that is kept fits these filters."),
  );
  list.restart();
  for (const events of [galleryEvents, verdictEvents]) events.addEventListener("change", list.reload, { signal });

  getResource(encodePath`/galleries/${gallery.name}/review-summary`, {}, signal).then(
    ({ cameras }) =>
      camera.append(
        ...cameras.filter((row) => row.camera).map((row) => h("option", { value: row.camera }, row.camera)),
      ),
    () => (camera.disabled = true),
  );

  const subtitle = gallery.review_seconds
    ? `Matches are kept for ${formatDuration(gallery.review_seconds)}`
    : "This gallery keeps no matches";
  return [
    renderHeading("History", subtitle),
    createFilterBar(
      list.restart,
      createField("Person", subjectInput),
      createField("Camera", camera),
      createField("Day", day),
      createField("State", state),
    ),
    list.element,
  ];
}
