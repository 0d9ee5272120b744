// The view of one review: the probe beside the enrolled photos, and the verdict controls.

import { encodePath, getResource, isGoneError } from "../api.js";
import { h, isolateText, setChildren, toJpegDataUrl } from "../dom.js";
import {
  EXTRAPOLATION_NOTICE,
  capitalize,
  describeFalseMatchProbability,
  formatDateTime,
  formatMatchTime,
  formatModality,
  formatOffset,
  formatRecentTime,
} from "../formatting.js";
import { createShortcutButton } from "../shortcuts.js";
import { createField, createInput } from "./forms.js";
import { renderBadge, renderDefinitionList, renderMetadataLine, renderPlaceholder } from "./layout.js";
import { loadRegion, pollWithWarning, renderBanner, renderEmptyState } from "./states.js";
import { hasVerdict, noteDrafts, submitVerdict } from "./verdicts.js";

const POLL_MILLISECONDS = 1500;
// Verdict buttons start disabled, so that a double key press cannot also decide the next review.
const VERDICT_DELAY_MILLISECONDS = 400;
const TONE_BY_STATE = { waiting: "warn", confirmed: "good", rejected: "bad" };

export const renderStateBadge = (state) => renderBadge(capitalize(state), TONE_BY_STATE[state]);
export const renderCameraName = (camera) => (camera ? isolateText(camera) : renderPlaceholder("No camera"));
export const renderRecordingBadge = ({ recording }) => recording && renderBadge("From a recording", "match");

/**
 * Polls the review summary, which names no subject and is not audited, and calls `onChange(summary)` when it changes
 * or after `invalidate()`. `element` shows a warning while either fails.
 */
export function pollReviewSummary(signal, onChange) {
  let [handledState, invalidationCount] = ["", 0];
  const element = pollWithWarning(POLL_MILLISECONDS, signal, async () => {
    const summary = await getResource("/review-summary", {}, signal);
    const state = JSON.stringify([summary, invalidationCount]);
    if (state !== handledState) await onChange(summary);
    handledState = state;
  });
  return { element, invalidate: () => invalidationCount++ };
}

function renderImages({ review, picture, photos }) {
  const enrolledFigure = h("figure");
  const thumbnails = photos.map((photo, index) =>
    h(
      "button",
      { type: "button", onclick: () => selectPhoto(index) },
      h("img", { src: toJpegDataUrl(photo.crop), alt: `Show enrolled photo ${index + 1}` }),
    ),
  );
  function selectPhoto(selectedIndex) {
    const photo = photos[selectedIndex];
    thumbnails.forEach((thumbnail, index) => (thumbnail.ariaPressed = String(index === selectedIndex)));
    const isMatchedPhoto = photo?.photo_id === review.photo_id;
    setChildren(
      enrolledFigure,
      h(
        "figcaption",
        null,
        h("strong", null, "Enrolled"),
        photo && h("span", null, isMatchedPhoto ? "the photo that matched" : "another of their photos"),
      ),
      h(
        "div.picture",
        null,
        photo
          ? h("img", { src: toJpegDataUrl(photo.crop), alt: "Enrolled photo" })
          : h("p", null, "No photo is stored for this person."),
      ),
    );
  }
  selectPhoto(0);
  return h(
    "div.pictures",
    { "data-modality": review.modality },
    h(
      "figure",
      null,
      h("figcaption", null, h("strong", null, "Seen"), h("span", null, formatMatchTime(review))),
      h(
        "div.picture",
        null,
        picture
          ? h("img", { src: toJpegDataUrl(picture), alt: "Probe" })
          : h("p", null, "The picture was erased when the match was rejected."),
      ),
    ),
    enrolledFigure,
    thumbnails.length > 1 && h("div.choices", null, thumbnails),
  );
}

const renderVerdict = (review) =>
  renderBanner(review.state === "confirmed" ? "good" : "neutral", [
    `${capitalize(review.state)} by `,
    isolateText(review.reviewer),
    ` at ${formatRecentTime(review.decided_at)}.`,
    review.note && h("small", null, isolateText(review.note)),
  ]);

function renderComparison(comparison) {
  const { review } = comparison;
  return [
    h(
      "header",
      null,
      h("h2", null, isolateText(review.subject_id)),
      renderStateBadge(review.state),
      renderRecordingBadge(review),
      renderMetadataLine(comparison.metadata),
    ),
    review.state !== "waiting" && renderVerdict(review),
    renderImages(comparison),
    h(
      "p.chance",
      null,
      describeFalseMatchProbability(review),
      h(
        "small",
        null,
        review.extrapolated && `${EXTRAPOLATION_NOTICE} `,
        review.modality === "body" && "This is a match of bodies, which mostly means the same clothes. ",
        "It is not the chance that this match is wrong: compare the pictures.",
      ),
    ),
    renderDefinitionList([
      [review.recording && !review.recorded_at ? "Searched" : "Time", formatDateTime(review.time)],
      review.recording && ["In the recording", formatOffset(review.offset)],
      ["Gallery", isolateText(review.gallery)],
      ["Camera", renderCameraName(review.camera)],
      ["Matched by", formatModality(review.modality)],
      ["Score", review.score.toFixed(3)],
      ["Kept until", formatDateTime(review.expires_at)],
    ]),
  ];
}

const renderNotFound = () => renderEmptyState("This match is gone", "It has expired, or its person was erased.");

async function fetchComparison({ gallery, id }, signal) {
  try {
    return await getResource(encodePath`/galleries/${gallery}/reviews/${id}`, {}, signal);
  } catch (error) {
    if (!isGoneError(error)) throw error;
    return null;
  }
}

/**
 * Creates the view. `onVerdict()` is called after this user's verdict, and `navigation` is a list of extra buttons.
 * `showReview(review)` loads a review, and `refreshReview()` picks up another user's verdict or an erasure.
 *
 * The note field and the buttons are created once and never replaced, so no load or refresh takes their focus.
 */
export function createComparisonView({ onVerdict, navigation }) {
  let currentReview = null;
  let displayedState = null; // a review state or "gone"; null while loading
  let enableTimer;

  function giveVerdict(verdict) {
    if (!hasVerdict(currentReview)) submitVerdict(currentReview, verdict);
    onVerdict();
  }
  const noteInput = createInput({
    maxlength: 2000,
    "aria-keyshortcuts": "m",
    placeholder: "Optional",
    oninput: () => noteDrafts.set(currentReview.id, noteInput.value),
  });
  const noteField = createField(["Note", h("kbd", { "aria-hidden": "true" }, "M")], noteInput);
  const verdictButtons = [
    createShortcutButton("c", "Confirm", () => giveVerdict("confirm"), "good", { "data-undoable": true }),
    createShortcutButton("r", "Reject", () => giveVerdict("reject"), "danger", { "data-undoable": true }),
  ];
  const content = h("div.comparison");
  const controls = h("div.verdict", null, noteField, verdictButtons, navigation);

  function setDisplayedState(state) {
    displayedState = state;
    const setButtonsEnabled = (isEnabled) => verdictButtons.forEach((button) => (button.disabled = !isEnabled));
    clearTimeout(enableTimer);
    setButtonsEnabled(false);
    const isOpen = state === "waiting" && !hasVerdict(currentReview);
    if (isOpen) enableTimer = setTimeout(setButtonsEnabled, VERDICT_DELAY_MILLISECONDS, true);
    const isNoteInUse = noteInput.value !== "" || document.activeElement === noteInput;
    controls.hidden = Boolean(state) && !isOpen && !navigation && !isNoteInUse;
  }

  function renderResult(comparison) {
    setDisplayedState(comparison?.review.state ?? "gone");
    return comparison ? renderComparison(comparison) : renderNotFound();
  }

  function showReview(review) {
    currentReview = review;
    noteInput.value = noteDrafts.get(review.id) ?? "";
    setDisplayedState(null);
    return loadRegion(content, async (signal) => {
      const comparison = await fetchComparison(review, signal);
      signal.throwIfAborted();
      return renderResult(comparison);
    });
  }

  async function refreshReview() {
    if (displayedState === "gone") return;
    const review = currentReview;
    const comparison = await fetchComparison(review);
    const state = comparison?.review.state ?? "gone";
    if (review !== currentReview || state === displayedState || state === "waiting") return;
    // `loadRegion` also cancels a slower first load, whose result would be older.
    await loadRegion(content, async () => renderResult(comparison), { keepsContent: true });
  }

  return { element: h("div.viewer", null, content, controls), showReview, refreshReview };
}
