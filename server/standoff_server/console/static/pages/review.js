// The Review page: a polled queue of the matches that await a verdict, in all of the key's galleries.

import { getResource } from "../api.js";
import {
  createComparisonView,
  pollReviewSummary,
  renderCameraName,
  renderRecordingBadge,
} from "../components/comparison.js";
import { renderHeading } from "../components/layout.js";
import { renderEmptyState, renderLoading } from "../components/states.js";
import { hasVerdict, verdictEvents } from "../components/verdicts.js";
import { createButton, h, isolateText, setChildren } from "../dom.js";
import { formatMatchTime, formatPlural } from "../formatting.js";
import { createShortcutButton } from "../shortcuts.js";

const PAGE_SIZE = 50;
const PREFETCH_DISTANCE = 10; // from the end of the queue, at which a selection loads another page

const renderEmptyQueue = (galleries) =>
  galleries.some((gallery) => gallery.review_seconds)
    ? renderEmptyState("No matches are waiting", "New ones appear here as they happen.")
    : renderEmptyState("No gallery keeps matches", "An admin can set how long they are kept, under Galleries.");

/** Fetches waiting reviews, newest first, until there are `minCount` and they reach back to `oldestId`. */
async function fetchQueue(minCount, oldestId, signal) {
  const reviews = [];
  let pageToken = 0;
  do {
    const query = { state: "waiting", page_size: Math.min(minCount, 1000), page_token: pageToken };
    const page = await getResource("/reviews", query, signal);
    reviews.push(...page.reviews);
    pageToken = page.next_page_token;
  } while (pageToken && (reviews.length < minCount || reviews.at(-1).id > oldestId));
  return { reviews, hasMore: Boolean(pageToken) };
}

export function renderReviewPage({ galleries, signal }) {
  const subtitle = h("span", { role: "status" });
  const [list, body] = [h("ol"), h("div", null, renderLoading())];
  const viewer = createComparisonView({
    onVerdict: () => moveSelection(1),
    navigation: [
      createShortcutButton("p", "Previous", () => moveSelection(-1)),
      createShortcutButton("n", "Next", () => moveSelection(1)),
    ],
  });
  const workspace = h(
    "div.desk",
    null,
    h("nav.queue", { "aria-label": "Waiting matches" }, list),
    h("section.card", null, viewer.element),
  );
  let queue = null; // the last result of `fetchQueue`, with the server's `waitingCount`
  let minCount = PAGE_SIZE;
  let selectedId = null;

  const listOpenReviews = () => queue.reviews.filter((review) => !hasVerdict(review));

  const renderQueueItem = (review) =>
    h(
      "button",
      {
        type: "button",
        "data-key": review.id,
        "aria-current": String(review.id === selectedId),
        onclick: () => selectReview(review),
      },
      h("strong", null, isolateText(review.subject_id)),
      h("small", null, renderCameraName(review.camera), h("span", null, formatMatchTime(review))),
      h("small", null, galleries.length !== 1 && isolateText(review.gallery), renderRecordingBadge(review)),
    );

  function renderQueue() {
    const reviews = listOpenReviews();
    const openCount = Math.max(reviews.length, queue.waitingCount - (queue.reviews.length - reviews.length));
    setChildren(subtitle, `${formatPlural(openCount, "match", "matches")} waiting`);
    setChildren(
      list,
      reviews.map((review) => h("li", null, renderQueueItem(review))),
      queue.hasMore && h("li", null, createButton("Show older matches", extendQueue, "quiet", { "data-key": "older" })),
    );
  }

  function extendQueue() {
    minCount = queue.reviews.length + PAGE_SIZE;
    poll.invalidate();
  }

  function selectReview(review) {
    selectedId = review?.id ?? null;
    renderQueue();
    const olderCount = listOpenReviews().filter((other) => other.id < selectedId).length;
    if (queue.hasMore && olderCount < PREFETCH_DISTANCE) extendQueue();
    if (!review) return setChildren(body, queue.hasMore ? renderLoading() : renderEmptyQueue(galleries));
    if (!workspace.isConnected) setChildren(body, workspace);
    viewer.showReview(review);
    list.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** Selects the next older or newer review. The queue is newest first, and may no longer hold the selected one. */
  function moveSelection(direction) {
    const reviews = listOpenReviews();
    const older = reviews.find((review) => review.id < selectedId) ?? reviews[0];
    const newer = reviews.findLast((review) => review.id > selectedId) ?? reviews.at(-1);
    selectReview(direction > 0 ? older : newer);
  }

  // Only the user changes an existing selection, so that a key press never applies to a review that has just arrived.
  function showQueue() {
    if (selectedId === null) selectReview(listOpenReviews()[0]);
    else renderQueue();
  }

  const poll = pollReviewSummary(signal, async (summary) => {
    queue = { ...(await fetchQueue(minCount, selectedId ?? Infinity, signal)), waitingCount: summary.waiting };
    showQueue();
    if (selectedId !== null && !queue.reviews.some((review) => review.id === selectedId)) await viewer.refreshReview();
  });
  verdictEvents.addEventListener("change", () => queue && showQueue(), { signal });
  verdictEvents.addEventListener("undo", (event) => queue && selectReview(event.detail), { signal });
  return [renderHeading("Review", subtitle), poll.element, body];
}
