// This tab's verdicts and note drafts. They outlive any page, so that navigation loses no draft and hides no failure.

import { createWriter, encodePath, getKeyName, isGoneError } from "../api.js";
import { createButton, h, isolateText } from "../dom.js";
import { describeError, formatMatchTime } from "../formatting.js";
import { createUndoButton } from "../shortcuts.js";
import { createAlert, showNotice } from "./states.js";

const UNDO_MILLISECONDS = 6000;
const LABELS = {
  confirm: { pending: "Confirming ", done: "Confirmed ", noun: "confirmation" },
  reject: { pending: "Rejecting ", done: "Rejected ", noun: "rejection" },
};

/** Dispatches "change" when `hasVerdict` changes or a verdict is recorded, and "undo" with the review as `detail`. */
export const verdictEvents = new EventTarget();
/** Notes by review id. */
export const noteDrafts = new Map();
const reviewIdsWithVerdict = new Set();
const unrecordedVerdicts = new Set(); // For each, a function that ends its undo period and awaits its request.

/** Returns whether this tab's verdict on the review is pending or recorded. */
export const hasVerdict = (review) => reviewIdsWithVerdict.has(review.id);
export const hasUnrecordedVerdicts = () => unrecordedVerdicts.size > 0;

/** Sends the verdicts that can still be undone. With `keepalive`, the requests outlive the page. */
export const flushVerdicts = (options) => Promise.all([...unrecordedVerdicts].map((flush) => flush(options)));

function setHasVerdict(review, isSet) {
  if (isSet) reviewIdsWithVerdict.add(review.id);
  else reviewIdsWithVerdict.delete(review.id);
  verdictEvents.dispatchEvent(new Event("change"));
}

function renderFailure(review, verdict, note, error) {
  const origin = [review.gallery, review.camera, formatMatchTime(review)].filter(Boolean);
  return h(
    "p",
    null,
    h(
      "strong",
      null,
      `Your ${LABELS[verdict].noun} of `,
      isolateText(review.subject_id),
      error.isOutcomeUnknown ? " may not have been recorded." : " was not recorded.",
    ),
    h(
      "small",
      null,
      origin.map((text, index) => [index > 0 && " · ", isolateText(text)]),
    ),
    describeError({ reason: error.reason, message: error.message }),
    note && h("span.note", null, "Your note: ", isolateText(note)),
  );
}

/** Sends `verdict`, "confirm" or "reject", after a period in which it can be undone. A failure stays on screen. */
export function submitVerdict(review, verdict) {
  const [note, keyName, write] = [noteDrafts.get(review.id) ?? "", getKeyName(), createWriter()];
  const label = h("p", null, LABELS[verdict].pending, isolateText(review.subject_id));
  let alert = createAlert("neutral", label, createUndoButton(undoVerdict));
  const timer = setTimeout(flush, UNDO_MILLISECONDS);
  let request = null;

  function replaceAlert(tone, ...content) {
    alert.remove();
    alert = createAlert(tone, ...content);
  }
  function dismiss() {
    unrecordedVerdicts.delete(flush);
    alert.remove();
  }
  function undoVerdict() {
    clearTimeout(timer);
    dismiss();
    setHasVerdict(review, false);
    verdictEvents.dispatchEvent(new CustomEvent("undo", { detail: review }));
  }
  function flush(options) {
    clearTimeout(timer);
    return (request ??= sendVerdict(options));
  }
  async function sendVerdict(options) {
    replaceAlert("neutral", label, h("span.spinner"));
    setHasVerdict(review, true);
    try {
      const route = encodePath`/galleries/${review.gallery}/reviews/${review.id}/${verdict}`;
      await write("POST", route, { json: { note }, keyName, ...options });
    } catch (error) {
      const isFinal = error.reason === "ALREADY_DECIDED" || isGoneError(error);
      const retryButton = !isFinal && createButton("Try again", () => (request = sendVerdict()));
      replaceAlert(
        "bad",
        renderFailure(review, verdict, note, error),
        h("div.buttons", null, retryButton, createButton("Dismiss", dismiss)),
      );
      return setHasVerdict(review, false);
    }
    dismiss();
    noteDrafts.delete(review.id);
    showNotice(LABELS[verdict].done, isolateText(review.subject_id));
    setHasVerdict(review, true);
  }

  unrecordedVerdicts.add(flush);
  setHasVerdict(review, true);
}
